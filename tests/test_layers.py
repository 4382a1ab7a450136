"""The import graph: packages follow the order of the table in docs/architecture.md, and modules form no cycle."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = "peft_rce"


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def list_imports(path, module_names):
    """Yield the modules that `path` imports anywhere, including inside functions and for type checking."""
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            submodules = (f"{module}.{alias.name}" for alias in node.names)
            yield from (name if name in module_names else module for name in submodules)


@pytest.fixture(scope="module")
def import_graph():
    paths = {get_module_name(path): path for path in (ROOT / PACKAGE).rglob("*.py")}
    return {name: set(list_imports(path, paths)) for name, path in paths.items()}


@pytest.fixture(scope="module")
def package_order():
    table = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").split("\n## ")[0]
    return [name for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall(r"`(\w+)`", cell)]


def test_every_package_is_in_the_table(import_graph, package_order):
    assert {name.split(".")[1] for name in import_graph if name != PACKAGE} == set(package_order)


def test_each_package_imports_only_earlier_packages(import_graph, package_order):
    def get_rank(module):
        """The root package re-exports from all others, so it is last."""
        return len(package_order) if module == PACKAGE else package_order.index(module.split(".")[1])

    edges = [(name, other) for name, imports in import_graph.items() for other in imports & import_graph.keys()]
    assert edges
    assert [(name, other) for name, other in edges if get_rank(other) > get_rank(name)] == []


def test_modules_form_no_import_cycle(import_graph):
    # A cycle raises `CycleError`, which lists its modules.
    assert import_graph.keys() <= set(TopologicalSorter(import_graph).static_order())


@pytest.mark.parametrize("package", ["routing", "concepts", "evolution"])
def test_the_method_does_not_import_peft(import_graph, package):
    modules = [name for name in import_graph if name.startswith(f"{PACKAGE}.{package}")]
    assert modules
    assert [name for name in modules if "peft" in {other.split(".")[0] for other in import_graph[name]}] == []
