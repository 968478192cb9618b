"""`help()` and `docs/reference.md` agree with the public signatures."""

import argparse
import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import asyncload
from asyncload import _cli, decoders, integrations

REFERENCE = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
MODULES = {"decoders": decoders, "integrations": integrations}
CLASSES = asyncload.AsyncDataset, asyncload.Source


def is_ours(value):
    return getattr(value, "__module__", "").startswith("asyncload")


def members_of(cls):
    """The public methods and properties that we define, and not those of torch or the ABCs."""
    owners = [owner for owner in cls.__mro__ if is_ours(owner)]
    return sorted({name for owner in owners for name in vars(owner) if name[0] != "_"} - {"kind"})


HOMES = {name: asyncload for name in asyncload.__all__ if name not in MODULES}
HOMES |= {name: module for module in MODULES.values() for name in module.__all__}
HOMES |= {name: cls for cls in CLASSES for name in members_of(cls) if callable(getattr(cls, name))}


def public(name):
    try:
        return getattr(HOMES[name], name)
    except ImportError as error:
        pytest.skip(str(error))


def parameters_of(value):
    function = value.__init__ if isinstance(value, type) else value
    if not is_ours(function):
        return []
    parameters = inspect.signature(function).parameters.values()
    return [p for p in parameters if p.name != "self" and p.name[0] != "_"]


@pytest.mark.parametrize("name", HOMES)
def test_help_describes_each_parameter(name):
    value = public(name)
    text = value.__doc__ or ""
    if isinstance(value, type) and is_ours(value.__init__):
        text += value.__init__.__doc__ or ""
    assert text.strip()
    # Either an entry such as `size: ...` or `rank, world_size: ...`, or the name in backticks.
    entries = ",".join(re.findall(r"^\s*([\w*]+(?:, \w+)*): \S", text, re.MULTILINE))
    described = {*re.findall(r"\w+", entries), *re.findall(r"`\**(\w+)[`=]", text)}
    assert [p.name for p in parameters_of(value) if p.name not in described] == []


@pytest.mark.parametrize("name", [name for name in HOMES if name != "AsyncDataset"])
def test_the_reference_gives_each_signature(name):
    value = public(name)
    if HOMES[name] is integrations or (isinstance(value, type) and issubclass(value, Exception)):
        assert f"`{name}`" in REFERENCE
        return
    if value is asyncload.Stats:  # which users read, and never build
        assert [p.name for p in parameters_of(value) if f"`{p.name}`" not in REFERENCE] == []
        return
    # The page says once, for all of them, that they take storage_options.
    kept = [p for p in parameters_of(value) if p.name != "storage_options"]
    signature = inspect.Signature([p.replace(annotation=p.empty) for p in kept])
    written = re.findall(rf"`(?:\w+\.)?{name}(\(.*?\))`", REFERENCE)
    assert str(signature).replace("'", '"') in written


def test_the_reference_gives_each_option_of_the_dataset_and_its_default():
    table = REFERENCE.partition("| Option | Default |")[2].partition("\n\n")[0]
    options = {p.name: p for p in parameters_of(asyncload.AsyncDataset) if p.kind is p.KEYWORD_ONLY}
    listed = []
    for names, defaults in re.findall(r"^\| (`.*?) \| (.*?) \|", table, re.MULTILINE):
        listed += (names := re.findall(r"`(\w+)`", names))
        stated = re.findall(r'`(None|True|False|\d+|"\w+")`', defaults)
        # A default of None may be told by what it stands for.
        for default in {options[name].default for name in names} - {None}:
            assert default in map(ast.literal_eval, stated), names
    assert sorted(listed) == sorted(options)


def test_the_reference_names_each_property():
    for cls in CLASSES:
        for name in members_of(cls):
            assert re.search(rf"`(\w*\.)?{name}[`(]", REFERENCE), name


def flags_of(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (flag for inner in action.choices.values() for flag in flags_of(inner))
        elif action.option_strings:
            yield action.option_strings[0]


@pytest.mark.parametrize("command", _cli._COMMANDS)
def test_the_reference_gives_each_flag(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"asyncload._cli.{command}").configure(parser)
    rows = " ".join(re.findall(rf"^\| `asyncload {command} .*", REFERENCE, re.MULTILINE))
    written = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", rows))
    assert written == set(flags_of(parser)) - {"-h", "--storage-options"}
