import random
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_odf.datasets import schemas, writer
from airflow_odf.datasets.commit import Commit
from airflow_odf.datasets.dataset import Dataset
from airflow_odf.datasets.errors import CorruptFile, IncompatibleSchema, InvalidRecords, MissingFile
from airflow_odf.datasets.identifiers import hash_file
from airflow_odf.datasets.logical_hash import logical_hash
from airflow_odf.datasets.reader import read_records
from airflow_odf.datasets.storage import LocalStorage
from tests.support import corpus
from tests.support.orders import add_rows
from tests.support.records import random_table
from tests.support.storages import counting, flip_byte, keys


@pytest.fixture
def commit(tmp_path):
    return Commit(Dataset(LocalStorage(tmp_path)))


def read(commit, **arguments):
    return read_records(commit.dataset, commit.state, **arguments).read_all()


def test_hashes_taken_in_flight_are_those_of_the_file_as_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_GROUP_ROWS", 8)
    for seed in range(120):
        table, _ = random_table(random.Random(seed), min_rows=1)
        commit = Commit(Dataset(LocalStorage(tmp_path)))
        data = add_rows(commit, table).slice
        path = tmp_path / data.key
        assert (hash_file(path), path.stat().st_size) == (data.physical_hash, data.size)
        assert logical_hash(pq.read_table(path)) == data.logical_hash, seed
        assert read(commit, columns=table.schema.names) == table.cast(schemas.canonical(table.schema)), seed


def test_types_that_parquet_would_change_are_stored_as_their_odf_type(commit):
    table = pa.table({"day": pa.array([date(2024, 2, 29)], pa.date64()), "tag": pa.array(["a"]).dictionary_encode()})
    data = add_rows(commit, table.append_column("items", pa.array([[1]]))).slice
    stored = pq.ParquetFile(commit.dataset.storage.path(data.key))
    assert stored.schema_arrow.types[4:6] == [pa.date32(), pa.string()]
    assert stored.schema.column(6).path == "items.list.item"


def test_offset_ranges_and_columns_are_read_from_only_the_files_that_hold_them(storage, monkeypatch):
    monkeypatch.setattr(writer, "_GROUP_ROWS", 4)
    commit = Commit(Dataset(storage))
    for start in range(0, 50, 10):
        add_rows(commit, [{"n": n, "text": str(n)} for n in range(start, start + 10)])
    commit.publish()
    for start, end, files in [(0, None, 5), (13, 27, 2), (19, 20, 2), (49, 99, 1), (50, None, 0), (7, 6, 0), (4, 4, 1)]:
        with counting() as requests:
            table = read(commit, start=start, end=end, columns=["n", "offset"])
        expected = list(range(start, 50 if end is None else min(end + 1, 50)))
        assert (table.to_pydict(), requests["data"]) == ({"n": expected, "offset": expected}, files)
    assert read(commit, columns=[]).num_rows == 50
    with pytest.raises(IncompatibleSchema, match="no column 'nope'"):
        read(commit, columns=["nope"])


def test_older_slices_are_read_in_the_current_schema(commit):
    add_rows(commit, [{"a": 1, "s": {"x": 1}}, {"a": 2, "s": None}])
    system = list(schemas.arrow_schema(commit.state))[:4]
    grown = pa.struct([("y", pa.string()), ("x", pa.int64())])
    commit.set_schema(schemas.from_arrow([*system, *pa.schema([("b", pa.bool_()), ("s", grown), ("a", pa.int64())])]))
    add_rows(commit, [{"a": 3, "b": True, "s": {"y": "y", "x": 3}}])
    commit.publish()
    assert read(commit, columns=["b", "s", "a"]).to_pylist() == [
        {"b": None, "s": {"y": None, "x": 1}, "a": 1},
        {"b": None, "s": None, "a": 2},
        {"b": True, "s": {"y": "y", "x": 3}, "a": 3},
    ]
    assert read(commit, columns=["b"])["b"].to_pylist() == [None, None, True]


def test_memory_stays_flat_while_a_long_stream_is_written(commit, monkeypatch):
    monkeypatch.setattr(writer, "_GROUP_BYTES", 2**20)
    add_rows(commit, [{"text": "x"}])
    schema, held = schemas.arrow_schema(commit.state), []

    def batches():
        for start in range(1, 40_000, 1000):
            held.append(pa.total_allocated_bytes())
            zeros = pa.repeat(0, 1000)
            columns = [pa.arange(start, start + 1000), zeros, zeros, zeros, pa.repeat("x" * 1000, 1000)]
            yield pa.table(columns, names=schema.names)

    assert commit.write_slice(batches()).num_records == 40_000
    assert max(held) - held[0] < 10 * 2**20


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ({"offset": [5], "n": [1]}, InvalidRecords, "count up from 1"),
        ({"offset": [1, 3, 2], "n": [1, 2, 3]}, InvalidRecords, "without gaps"),
        ({"n": ["one"]}, InvalidRecords, "column 'n' cannot be stored as int64"),
        ({"n": [1.5]}, InvalidRecords, "column 'n' cannot be stored as int64"),
        ({"n": [1], "event_time": [None]}, InvalidRecords, "column 'event_time' is required"),
    ],
)
def test_records_that_do_not_fit_leave_no_file(commit, tmp_path, rows, error, message):
    add_rows(commit, [{"n": 0}])
    with pytest.raises(error, match=message):
        add_rows(commit, pa.table(rows))
    assert len(keys(commit.dataset.storage)) == 1
    assert not list(tmp_path.glob(".tmp/*"))


@pytest.mark.parametrize("value", [None, [{"a": 1}], {}], ids=["null", "list of structs", "empty struct"])
def test_columns_that_kamu_cannot_hash_are_refused(commit, value):
    with pytest.raises(IncompatibleSchema, match="column 'odd' cannot be stored"):
        add_rows(commit, [{"odd": value}])


def test_a_damaged_or_missing_slice_is_named_rather_than_read(commit):
    key = add_rows(commit, pa.table({"n": pa.arange(0, 5000)})).slice.key
    commit.publish()
    flip_byte(commit.dataset.storage, key, 1000)
    with pytest.raises(CorruptFile, match=key):
        read(commit)
    commit.dataset.storage.delete(key)
    with pytest.raises(MissingFile, match=key) as caught:
        read(commit)
    assert not caught.value.recoverable


def test_a_slice_and_raw_schema_written_by_kamu_are_read():
    dataset = Dataset(LocalStorage(corpus("kamu-datasets", "vessels.gps")))
    table = read_records(dataset, dataset.state(), start=4000, check_hashes=True).read_all()
    assert table["offset"].to_pylist() == list(range(4000, 4646))
    assert table.schema.field("system_time").type == schemas.TIMESTAMP


def test_a_damaged_raw_schema_is_refused():
    for encoded in ("", "AAAA", "/////wAAAAA=", "BAAAAP///38="):
        with pytest.raises(IncompatibleSchema, match="cannot be read"):
            schemas.read_raw_arrow(encoded)


def test_arrow_types_map_to_odf_types_and_back():
    required = pa.field("item", pa.int8(), nullable=False)
    same = [pa.null(), pa.duration("us"), pa.map_(pa.string(), pa.int8()), pa.list_(required, 3), pa.decimal256(39, 0)]
    changed = {
        pa.large_list(pa.string_view()): pa.list_(pa.string()),
        pa.timestamp("ns"): pa.timestamp("ns", "UTC"),
        pa.decimal256(10, 1): pa.decimal128(10, 1),
    }
    for before, after in [*zip(same, same, strict=True), *changed.items(), (pa.uuid(), pa.binary(16))]:
        assert schemas.canonical(pa.schema([("x", before)])) == pa.schema([("x", after)])
    with pytest.raises(IncompatibleSchema, match="column 'x'"):
        schemas.from_arrow(pa.schema([("x", pa.month_day_nano_interval())]))


def test_slices_written_side_by_side_come_back_in_order(commit):
    add_rows(commit, [{"n": 0}])
    names = schemas.arrow_schema(commit.state).names
    bounds = [(1, 4), (4, 4), *((start, start + 2) for start in range(4, 40, 2))]
    tables = (pa.table([pa.arange(a, b), *[pa.repeat(0, b - a)] * 3, pa.arange(a, b)], names=names) for a, b in bounds)
    for data in commit.write_slices(tables):
        commit.add_data(data)
    assert read(commit)["n"].to_pylist() == list(range(40))
    assert len(commit.dataset.slices(commit.state)) == 20
