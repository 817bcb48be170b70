import pytest

from tests.support import python


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_rows_are_reduced_where_they_lie(kind):
    assert python("-m", "tests.runtime.sharded_checks", kind) == "checked\n"


def test_fits_of_sharded_rows_and_inside_shard_map():
    assert python("-m", "tests.runtime.sharded_fits") == "checked\n"
