"""The docstrings describe every public name and option, and `docs/reference.md` shows them all."""

import argparse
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
    # Either an entry such as `size: ...`, or the name in backticks.
    entries = re.findall(r"^\s*\**(\w+): \S", text, re.MULTILINE)
    described = {*entries, *re.findall(r"`\**(\w+)[`=]", text)}
    assert [p.name for p in parameters_of(value) if p.name not in described] == []


@pytest.mark.parametrize("cls", [*CLASSES, asyncload.Stats])
def test_each_member_has_a_docstring(cls):
    """The site leaves out a member that has none."""
    fields = getattr(cls, "__dataclass_fields__", ())
    members = [name for name in members_of(cls) if name not in fields]
    assert [name for name in members if not getattr(cls, name).__doc__] == []


def test_the_reference_shows_each_public_name_once():
    names = [f"{home.__name__}.{name}" for name, home in HOMES.items() if inspect.ismodule(home)]
    assert sorted(re.findall(r"^::: (\S+)$", REFERENCE, re.MULTILINE)) == sorted(names)
    assert dir(asyncload) == asyncload.__all__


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
