"""The rules of the source's layout that import-linter cannot state."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import shadegrad

ROOT = Path(shadegrad.__file__).parent
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in ROOT.rglob("*.py")
}


def imported(tree):
    """Those under `TYPE_CHECKING` and in functions count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            for each in node.names:
                yield name if (name := f"{node.module}.{each.name}") in TREES else node.module


def test_no_files_import_each_other_in_a_circle():
    graph = {name: set(imported(tree)) & TREES.keys() for name, tree in TREES.items()}
    assert len([*TopologicalSorter(graph).static_order()]) == len(TREES)


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_no_package_uses_anothers_private_members():
    defined, used = defaultdict(set), defaultdict(set)
    for module, tree in TREES.items():
        package = module.removeprefix("shadegrad.").partition(".")[0]
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[package].add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[package].add(node.id)
            elif isinstance(node, ast.Attribute) and is_private(node.attr):
                own = isinstance(node.value, ast.Name) and node.value.id == "self"
                (defined if own else used)[package].add(node.attr)
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith(f"shadegrad.{package}"):
                used[package].update(each.name for each in node.names if is_private(each.name))
    ours = set().union(*defined.values())
    foreign = {package: (names & ours) - defined[package] for package, names in used.items()}
    assert {package: names for package, names in foreign.items() if names} == {}
