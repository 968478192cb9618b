"""A kind of task lives in one module, and the rest of a pipeline does not know of it."""

import ast
import re

from asyncload._pipeline import SUPPLIERS
from tests.test_structure import TREES, imported_by

FOLDERS = ("_pipeline", "_workers", "_ipc", "_report.meter", "_loader")
HOMES = {name.partition(":")[0] for name in SUPPLIERS}
# What the suppliers' tasks run in a worker.
IN_WORKERS = {"asyncload._workers.chunks", "asyncload._workers.packed"}
OTHERS = {
    name: tree
    for name, tree in TREES.items()
    if name.removeprefix("asyncload.").startswith(FOLDERS) and name not in HOMES | IN_WORKERS
}
OF_RECORDS = re.compile(
    r"records|Record|^RECORD$|record_(?!stream|event|function)|Unpack(ing|Task|er)"
)  # less torch's own


def names_in(tree):
    fields = "id", "attr", "name", "arg"
    found = (getattr(node, field, None) for node in ast.walk(tree) for field in fields)
    return {name for name in found if isinstance(name, str)} | set(imported_by(tree))


def test_only_the_record_tasks_own_module_knows_what_a_record_is():
    assert any(map(OF_RECORDS.search, names_in(TREES["asyncload._pipeline.record_blocks"])))
    found = {name: [*filter(OF_RECORDS.search, names_in(tree))] for name, tree in OTHERS.items()}
    assert {name: words for name, words in found.items() if words} == {}


def test_nothing_imports_a_suppliers_module():
    assert [name for name, tree in TREES.items() if HOMES & set(imported_by(tree))] == []


def test_the_scheduler_names_no_kind_of_task_or_read():
    kinds = {"Lookup", "Decoding", "WrappedDecoding", "Collation", "SharedRead", "BatchCheck"}
    classes = [node for tree in TREES.values() for node in tree.body if type(node) is ast.ClassDef]
    assert kinds <= {node.name for node in classes}
    assert not kinds & names_in(TREES["asyncload._pipeline.scheduler"])
