"""The Source spec: ingress, prepare, read, preprocess and merge."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from airflow_odf.resources.base import ByKind, Model
from airflow_odf.resources.data_schema import DataSchema
from airflow_odf.resources.faults import invalid
from airflow_odf.resources.references import ValueRef
from airflow_odf.resources.scalars import Count, HeaderName, NotBoolean, Positive, Text
from airflow_odf.resources.templates import Template
from airflow_odf.resources.transforms import Transform

NonEmptyList = Annotated[tuple[Text, ...], Field(min_length=1)]


def _check_time_pattern(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except (re.error, RecursionError, OverflowError) as error:
        raise invalid(f"not a regular expression: {error}") from None
    if not groups:
        raise invalid(r"put the timestamp in a group, as in `data-(\d+-\d+-\d+)\.csv`")
    return pattern


class FromMetadata(Model):
    """The file's modification time, or the Last-Modified header."""

    kind: Literal["FromMetadata"] = "FromMetadata"


class FromPath(Model):
    """The first group that `pattern` finds in the file's name."""

    kind: Literal["FromPath"] = "FromPath"
    pattern: Annotated[str, AfterValidator(_check_time_pattern)]
    timestamp_format: Text | None = None


class FromSystemTime(Model):
    """The time of the ingest."""

    kind: Literal["FromSystemTime"] = "FromSystemTime"


class CacheForever(Model):
    """Never fetch again after the first time."""

    kind: Literal["Forever"] = "Forever"


EventTimeSource = Annotated[FromMetadata | FromPath | FromSystemTime, ByKind(bare=True)]
SourceCaching = Annotated[CacheForever, ByKind(bare=True)]


class RequestHeader(Model):
    name: HeaderName
    value: Template = Field(repr=False)


class UrlIngress(Model):
    """Polls a URL."""

    kind: Literal["Url"] = "Url"
    url: Template = Field(min_length=1, repr=False)
    headers: tuple[RequestHeader, ...] = ()
    event_time: EventTimeSource | None = None
    cache: SourceCaching | None = None


class FilesGlobIngress(Model):
    """Ingests each new file that matches `path`, which is relative to the manifest."""

    kind: Literal["FilesGlob"] = "FilesGlob"
    path: Text
    order: Literal["ByName", "ByEventTime"] = "ByName"
    event_time: EventTimeSource | None = None
    cache: SourceCaching | None = None


class EnvVar(Model):
    name: Text
    value: Template | None = Field(default=None, repr=False)


class ContainerIngress(Model):
    """Runs a container and reads its standard output."""

    kind: Literal["Container"] = "Container"
    image: Template = Field(min_length=1)
    command: tuple[str, ...] | None = None
    args: tuple[Template, ...] | None = None
    env: tuple[EnvVar, ...] = ()


class EvmLogsIngress(Model):
    """Blockchain logs. This node cannot run it."""

    kind: Literal["EvmLogs"] = "EvmLogs"
    chain_id: Count | None = None
    node_url: Template | None = Field(default=None, repr=False)
    filter: str | None = None
    signature: str | None = None


class MqttTopic(Model):
    path: Text
    qos: Literal["AtMostOnce", "AtLeastOnce", "ExactlyOnce"] = "AtMostOnce"


class MqttIngress(Model):
    """Reads messages from an MQTT broker."""

    kind: Literal["Mqtt"] = "Mqtt"
    host: Text
    port: Annotated[int, Field(ge=1, le=65535), NotBoolean]
    username: str | None = None
    password: Template | None = Field(default=None, repr=False)
    topics: tuple[MqttTopic, ...] = Field(min_length=1)


class MemoryBuffer(Model):
    """Holds up to `bufferSize` pushed records until they are ingested."""

    kind: Literal["Memory"] = "Memory"
    buffer_size: Annotated[Count, Positive] | None = None
    overflow_policy: Literal["Reject", "DropOldest"] = "Reject"


class RestEndpointIngress(Model):
    """Takes records that are pushed over HTTP or with `odf push`."""

    kind: Literal["RestEndpoint"] = "RestEndpoint"
    buffer: Annotated[MemoryBuffer, ByKind()] | None = None


Ingress = Annotated[
    UrlIngress | FilesGlobIngress | ContainerIngress | EvmLogsIngress | MqttIngress | RestEndpointIngress,
    ByKind(renamed={"EthereumLogs": "EvmLogs"}),
]


class DecompressStep(Model):
    """Unpacks the fetched bytes. `subPath` picks the member of an archive."""

    kind: Literal["Decompress"] = "Decompress"
    format: Literal["Gzip", "Zip"]
    sub_path: Text | None = None


class PipeStep(Model):
    """Passes the fetched bytes through a command."""

    kind: Literal["Pipe"] = "Pipe"
    command: tuple[str, ...] = Field(min_length=1)


PrepStep = Annotated[DecompressStep | PipeStep, ByKind()]


class BaseRead(Model):
    """What all formats share. `ddlSchema` is the older way to declare columns, as `name TYPE` strings."""

    kind: str
    # Pydantic reserves the attribute `schema`.
    schema_: DataSchema | None = Field(default=None, alias="schema")
    ddl_schema: tuple[Text, ...] | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(columns := data.get("schema"), list) and "ddlSchema" not in data:
            if any(isinstance(column, dict) for column in columns):
                raise invalid("put the list of columns under `fields:`", "schema")
            return {"ddlSchema" if key == "schema" else key: value for key, value in data.items()}
        return data

    @model_validator(mode="after")
    def _check_one_schema(self) -> Self:
        if self.schema_ is not None and self.ddl_schema is not None:
            raise invalid("give either `schema` or `ddlSchema`", "ddlSchema")
        return self


class TextRead(BaseRead):
    encoding: Text = "utf8"
    date_format: Text = "rfc3339"
    timestamp_format: Text = "rfc3339"
    decimal_separator: Literal[".", ","] | None = None


class CsvRead(TextRead):
    """Delimited text."""

    kind: Literal["Csv"] = "Csv"
    separator: Text = ","
    quote: str = '"'
    escape: str = "\\"
    header: bool = False
    infer_schema: bool = False
    null_value: str = ""
    skip_rows: Count = 0


class JsonRead(TextRead):
    """An array of objects, at the root or at the dotted `subPath`."""

    kind: Literal["Json"] = "Json"
    sub_path: Text | None = None


class NdJsonRead(TextRead):
    """One JSON object per line."""

    kind: Literal["NdJson"] = "NdJson"


class GeoJsonRead(BaseRead):
    """One FeatureCollection."""

    kind: Literal["GeoJson"] = "GeoJson"


class NdGeoJsonRead(BaseRead):
    """One Feature per line."""

    kind: Literal["NdGeoJson"] = "NdGeoJson"


class EsriShapefileRead(BaseRead):
    """A zipped shapefile. `subPath` picks the `.shp` member."""

    kind: Literal["EsriShapefile"] = "EsriShapefile"
    sub_path: Text | None = None


class ParquetRead(BaseRead):
    """A Parquet file."""

    kind: Literal["Parquet"] = "Parquet"


ReadStep = Annotated[
    CsvRead | JsonRead | NdJsonRead | GeoJsonRead | NdGeoJsonRead | EsriShapefileRead | ParquetRead,
    ByKind(renamed={"JsonLines": "NdJson"}),
]


class AppendMerge(Model):
    """Appends every row."""

    kind: Literal["Append"] = "Append"


class KeyedMerge(Model):
    kind: str
    primary_key: NonEmptyList


class LedgerMerge(KeyedMerge):
    """Appends the rows whose key was never seen."""

    kind: Literal["Ledger"] = "Ledger"


class SnapshotMerge(KeyedMerge):
    """Takes the input as the whole current state, and records what changed."""

    kind: Literal["Snapshot"] = "Snapshot"
    compare_columns: NonEmptyList | None = None


class ChangelogStreamMerge(KeyedMerge):
    """Stores rows that carry their own operation column."""

    kind: Literal["ChangelogStream"] = "ChangelogStream"


class UpsertStreamMerge(KeyedMerge):
    """Turns upserts and deletes into appends, corrections and retractions."""

    kind: Literal["UpsertStream"] = "UpsertStream"


MergeStrategy = Annotated[
    AppendMerge | LedgerMerge | SnapshotMerge | ChangelogStreamMerge | UpsertStreamMerge, ByKind()
]


class Vocabulary(Model):
    """Other names for the system columns."""

    offset_column: Text | None = None
    operation_type_column: Text | None = None
    system_time_column: Text | None = None
    event_time_column: Text | None = None


class SourceSpec(Model):
    """Where data comes from and how it becomes records. An Ingest task pairs it with a root dataset."""

    renamed = {"fetch": "ingress"}

    config: dict[str, ValueRef] = Field(default_factory=dict)
    ingress: Ingress | None = None
    prepare: tuple[PrepStep, ...] = ()
    read: ReadStep
    preprocess: Transform | None = None
    merge: MergeStrategy = Field(default_factory=AppendMerge)
    vocab: Vocabulary | None = None

    @property
    def is_push(self) -> bool:
        return self.ingress is None or isinstance(self.ingress, RestEndpointIngress)
