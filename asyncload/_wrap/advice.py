"""Telling that a sample failed because a library that we have not adapted was given a URL."""

import traceback
from typing import Any

from asyncload._wrap.changes import walk
from asyncload._wrap.routes import as_text, as_url

LOCAL_PATH = (
    "If a library was given a URL that it cannot open, give it a name from asyncload.local_path: "
    "`with asyncload.local_path(url) as path: ...`"
)


def may_be_unopened_url(error: BaseException, dataset: Any, opened: str | None) -> bool:
    """Whether the failing code had a URL in hand, other than the one that we last `opened`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]  # less our own
    values = [*error.args, *(value for frame in frames for value in frame.f_locals.values())]
    if opened is None:  # the URL may never have had a name of its own
        for _, part in walk(dataset):
            values += part[:1] if type(part) is list else [part]
    values += [item for value in values if type(value) is tuple for item in value[:8]]
    urls = {as_url(word.strip("'\"")) for v in values for word in (as_text(v) or "")[:4096].split()}
    return any(url and not (opened and url.startswith(opened)) for url in urls)
