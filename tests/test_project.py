"""Properties of the installed package. import-linter checks the order of its layers."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import relflow

PACKAGE = Path(relflow.__file__).parent


def list_imported_names(path):
    """Return the dotted names that a file imports at any depth, lazy imports included."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


def test_package_declares_its_types():
    assert (PACKAGE / "py.typed").exists()


def test_modules_have_no_import_cycle():
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    graph = {module: list_imported_names(path) & paths.keys() for module, path in paths.items()}
    assert "relflow.edits" in graph["relflow.model"]
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)  # A cycle raises CycleError.
