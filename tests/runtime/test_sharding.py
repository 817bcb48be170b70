import pytest

from tests.support import python


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", pytest.param("Explicit", marks=pytest.mark.thorough)])
def test_sharded_rows_are_reduced_where_they_lie(kind):
    assert python("-m", "tests.runtime.sharded_checks", kind) == "checked\n"


@pytest.mark.slow
@pytest.mark.thorough
def test_fits_of_sharded_rows_and_inside_shard_map():
    assert python("-m", "tests.runtime.sharded_fits") == "checked\n"
