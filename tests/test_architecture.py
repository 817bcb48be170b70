"""Imports point one way, and the package keeps its shape."""

import ast
import collections
import graphlib
import re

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


def test_only_the_runtime_and_the_boundary_ask_what_is_traced():
    asking = {
        module.removeprefix("mvn_jax.")
        for module in set(PATHS) - within("_runtime")
        if re.search(r"is_traced|is_staging|Tracer", PATHS[module].read_text())
    }
    assert asking <= {
        "_arrays.digits", "_arrays.numbers", "_data.devices", "_data.prepare", "_solve.outcome",
        "_solve.problem", "_summary", "_verify",
    }  # fmt: skip


def test_no_two_classes_share_a_name():
    nodes = (node for path in PATHS.values() for node in ast.walk(ast.parse(path.read_text())))
    names = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_member_of_a_class_hides_a_name_in_its_annotations():
    """From Python 3.14 on they are evaluated late, when all the members exist."""
    hidden = []
    for module, path in PATHS.items():
        for node in ast.walk(ast.parse(path.read_text())):
            body = node.body if isinstance(node, ast.ClassDef) else []
            fields = [part for part in body if isinstance(part, ast.AnnAssign)]
            members = {part.name for part in body if isinstance(part, ast.FunctionDef)}
            members |= {field.target.id for field in fields if field.value}
            names = (part for field in fields for part in ast.walk(field.annotation))
            hidden += [(module, name.id) for name in names if getattr(name, "id", "") in members]
    assert hidden == []
