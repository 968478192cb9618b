"""Rules about the package's shape that import-linter's layers do not cover."""

import ast
import collections
import functools
import graphlib
from pathlib import Path

import asyncload

ROOT = Path(asyncload.__file__).parent
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text())
    for path in ROOT.rglob("*.py")
}


def imported_by(tree):
    """Imports anywhere in a module count, those inside functions and for types included."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in TREES else node.module for name in names)


def test_no_modules_import_each_other():
    graph = {name: {*imported_by(tree)} & TREES.keys() - {name} for name, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_no_two_classes_share_a_name():
    homes = collections.defaultdict(list)
    for module, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


@functools.cache
def private_members(node):
    """Those that this code defines: its methods and fields, and what it sets on `self`."""
    found = set()
    for part in ast.walk(node):
        if isinstance(part, ast.FunctionDef | ast.AsyncFunctionDef):
            found.add(part.name)
        elif isinstance(part, ast.AnnAssign) and isinstance(part.target, ast.Name):
            found.add(part.target.id)
        elif isinstance(part, ast.keyword) and part.arg:  # as in `vars(self).update(_name=...)`
            found.add(part.arg)
        elif isinstance(part, ast.Attribute) and is_own(part) and type(part.ctx) is ast.Store:
            found.add(part.attr)
    return {name for name in found if name[0] == "_" and not name.endswith("__")}


def is_own(attribute):
    return ast.unparse(attribute.value) in ("self", "cls", "super()")


@functools.cache
def classes_in(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def test_nothing_reaches_into_another_classes_private_members():
    """A class may use its own on other instances, and so may the functions of its module."""
    private = {
        name for tree in TREES.values() for c in classes_in(tree) for name in private_members(c)
    }
    private -= {"_asdict", "_fields", "_make", "_replace"}  # public in a named tuple
    reaches = []
    for module, tree in TREES.items():
        for scope in tree.body:
            owners = [scope] if isinstance(scope, ast.ClassDef) else classes_in(tree)
            foreign = private - {name for owner in owners for name in private_members(owner)}
            reaches += [
                f"{module}: {ast.unparse(node)}"
                for node in ast.walk(scope)
                if isinstance(node, ast.Attribute) and node.attr in foreign and not is_own(node)
            ]
    assert reaches == []
