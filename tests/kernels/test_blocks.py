import pytest

from tests.support import python


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_rows_are_reduced_where_they_lie(kind):
    assert python("-m", "tests.kernels.sharded_checks", kind) == "checked\n"
