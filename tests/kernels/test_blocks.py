import pytest

from tests.support import python


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("Auto", "line"), ("Auto", "grid"), ("Explicit", "grid"), ("Explicit", "current")],
)
def test_sharded_rows_are_reduced_where_they_lie(kind, layout):
    assert python("-m", "tests.kernels.sharded_checks", kind, layout) == "checked\n"
