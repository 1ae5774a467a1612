import pytest

from airflow_odf.datasets.parallel import map_ahead


def two_numbers_and_an_error(numbers):
    yield from numbers
    raise EOFError


@pytest.mark.parametrize("threads", [1, 8])
def test_results_and_errors_come_in_the_order_of_the_items(threads):
    results = map_ahead(lambda number: 6 // number, two_numbers_and_an_error([1, 2]), threads)
    assert [next(results), next(results)] == [6, 3]
    with pytest.raises(EOFError):
        next(results)
    with pytest.raises(ZeroDivisionError):
        list(map_ahead(lambda number: 6 // number, two_numbers_and_an_error([1, 0]), threads))
