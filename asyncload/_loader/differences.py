"""Tells a fault of an actor's machine from a fault of the data, and names the fix.

A file or module that only the actor lacks is no bad sample. If `on_error` passed over it, the
batches would depend on which machine made them.
"""

import functools
import importlib.util
import os
import re
import sys
from collections.abc import Callable

from asyncload._errors import printable
from asyncload._ipc.protocol import Broken, Delivery, Failure, Message, Warn
from asyncload._loader.host import package_versions

_NO_MODULE = re.compile(r"No module named '([\w.]+)'")
_QUOTED = re.compile(r"'([^'\0]+)'|\"([^\"\0]+)\"")

_own_versions = functools.cache(package_versions)


def in_versions(theirs: dict[str, str]) -> list[Warn]:
    """A warning, if a package that makes batches differs from ours."""
    pairs = [(name, theirs.get(name), ours) for name, ours in _own_versions().items()]
    found = ", ".join(
        f"{name} {there} (here {here})" for name, there, here in pairs if there != here
    )
    advice = "so its batches may differ from this machine's. Install the same versions on both."
    return [Warn(f"An actor has {found}, {advice}")] if found else []


def explain(
    messages: list[Message], machine: str, unreadable: Callable[[list[str]], list[str]]
) -> list[Message]:
    """The same messages, or else one `Broken` if a failure in them is of the machine's making.

    `unreadable` asks the actor which of some paths it cannot read.
    """
    failures = [failure for message in messages for failure in _failures_in(message)]
    if not failures:
        return messages
    for failure in failures:
        if module := _lacking_module(failure):
            return [_no_module(module, machine)]
    here = [path for failure in failures for path in _paths_in(failure) if os.access(path, os.R_OK)]
    if here and (lacking := unreadable(here)):
        reason = (
            f"it cannot read {printable(lacking[0])}, which this machine can. Mount the files at "
            "the same path on every node, or read them from a URL such as s3://."
        )
        return [Broken(Failure(f"the actor on {machine}", reason))]
    return [_located(message, machine) for message in messages]


def actor_failed(failure: Failure, machine: str | None) -> Broken:
    """For an error from the cluster itself, such as an actor that cannot import this package."""
    if found := _NO_MODULE.search(failure.summary):
        return _no_module(found[1], machine)
    return Broken(Failure(f"the actor on {machine}" if machine else "an actor", failure.summary))


def _no_module(module: str, machine: str | None) -> Broken:
    reason = (
        f"it cannot import {module}, which this machine can. Install it on every node, or send it "
        "with runtime_env={'py_modules': [...]} in ray.init()."
    )
    return Broken(Failure(f"the actor on {machine}" if machine else "an actor", reason))


def _failures_in(message: Message) -> list[Failure]:
    if isinstance(message, Delivery):
        entries = [*filter(None, [message.error]), *message.passed_over, *message.swallowed]
        return [entry.failure for entry in entries]
    return [message.failure] if isinstance(message, Broken) else []


def _lacking_module(failure: Failure) -> str | None:
    """The trace counts, since a library may have raised an error of its own from the import's."""
    for name in _NO_MODULE.findall(failure.summary + failure.trace):
        if sys.modules.get(name) or ("." not in name and importlib.util.find_spec(name)):
            return str(name)
    return None


def _paths_in(failure: Failure) -> list[str]:
    """The sample's file, and any that user code has named in its error."""
    named = [single or double for single, double in _QUOTED.findall(failure.summary)]
    if not failure.summary.startswith(("FileNotFoundError", "PermissionError")):
        named = [name for name in named if "/" in name]
    paths = [*filter(None, [failure.url]), *named]
    return [path.removeprefix("file://") for path in paths if "\0" not in path]


def _located(message: Message, machine: str) -> Message:
    """Say where an error that is about to be raised happened."""

    def locate(failure: Failure) -> Failure:
        note = f"on {machine}"
        if failure.stage == "read" and not failure.tolerable:
            note += ", which has only storage_options and its own machine's credentials"
        return failure._replace(summary=f"{failure.summary} ({note})")

    if isinstance(message, Delivery) and (error := message.error):
        return message._replace(error=error._replace(failure=locate(error.failure)))
    if isinstance(message, Broken):
        return message._replace(failure=locate(message.failure))
    return message
