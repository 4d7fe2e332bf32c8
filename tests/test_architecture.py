"""The import rules of docs/architecture.md."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import leaqi_torch

PACKAGE = Path(leaqi_torch.__file__).parent


def read_imports(package):
    """Return the modules that each module imports: its own package's, and libraries."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for path in package.rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {}
    for module, path in paths.items():
        graph[module] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in paths else node.module for name in names}
    return graph


def test_no_modules_import_each_other():
    TopologicalSorter(read_imports(PACKAGE)).prepare()


def test_a_cycle_through_from_package_import_module_is_found(tmp_path):
    for name, other in "ab", "ba":
        (tmp_path / f"{name}.py").write_text(f"from {tmp_path.name} import {other}")
    with pytest.raises(CycleError):
        TopologicalSorter(read_imports(tmp_path)).prepare()


def test_the_lower_packages_import_only_those_below_them():
    order = [
        "errors",
        "progress",
        "corpus",
        "experts",
        "heuristics",
        "modeling",
        "training",
        "zero_shot",
    ]
    for module, imports in read_imports(PACKAGE).items():
        if (package := module.partition(".")[2].partition(".")[0]) in {"corpus", *order[5:]}:
            used = {name.split(".")[1] for name in imports if name.startswith("leaqi_torch.")}
            assert used <= set(order[: order.index(package) + 1]), module


@pytest.mark.parametrize(("library", "allowed"), [("click", "leaqi_torch.cli"), ("pickle", "none")])
def test_libraries_stay_where_they_belong(library, allowed):
    users = [module for module, imports in read_imports(PACKAGE).items() if library in imports]
    assert [module for module in users if not module.startswith(allowed)] == []


def test_every_public_name_exists():
    assert all(getattr(leaqi_torch, name).__name__ == name for name in leaqi_torch.__all__)
