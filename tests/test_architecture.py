"""Imports point one way."""

import ast
import graphlib

import mvn_jax as mvn
from tests.support import ROOT

PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "mvn_jax").rglob("*.py")
}


def imports(module):
    """Wherever they stand, but for the lazy top level."""
    for node in ast.walk(ast.parse(PATHS[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mvn_jax"):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in PATHS else node.module


GRAPH = {module: set(imports(module)) - {"mvn_jax", module} for module in PATHS}


def within(*packages):
    return {module for module in PATHS if module.removeprefix("mvn_jax.").startswith(packages)}


def test_there_is_no_cycle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == set(PATHS)


def test_the_mathematics_knows_no_files_and_no_printing():
    mathematics = within(
        "_kernels", "_solve", "covariance", "models", "_data.likelihood", "reference"
    )
    for module in mathematics:
        assert not GRAPH[module] & within("_io", "_display", "_cli"), module


def test_the_command_uses_the_public_names():
    for module in within("_cli"):
        assert GRAPH[module] <= within("_cli"), module


def test_public_names_are_documented():
    manual = (ROOT / "docs" / "api.md").read_text()
    assert [
        name for name in mvn.__all__ if name not in manual or not getattr(mvn, name).__doc__
    ] == []
