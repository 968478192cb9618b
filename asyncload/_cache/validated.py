"""The version that each file was seen to have in one pass, in bounded memory."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_64_intdigest

from asyncload._cache.layout import encode

MAX_IN_MEMORY = 100_000  # URLs, at about 200 bytes each
_SETUP = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA cache_size = -16000;
CREATE TABLE versions (url INTEGER PRIMARY KEY, version BLOB);
BEGIN;
"""


class ValidatedVersions:
    """Maps URLs to versions. The first ones are in a dict, and the rest in a nameless SQLite file.

    Nothing moves between the two: a shuffled epoch visits every file once, so no file is worth
    more than another. If the file fails, its URLs are forgotten and will be validated again.
    """

    def __init__(self, folder: str | None, warn: Callable[[str], None]) -> None:
        """With no `folder`, SQLite picks a temporary one."""
        self._folder, self._warn = folder, warn
        self._memory: dict[str, str] = {}
        self._database: Any = None
        self._closed = False
        # Every cache hit calls this, so it is the dict's own method for as long as it can be.
        self.get: Callable[[str], str | None] = self._memory.get

    def set(self, url: str, version: str) -> None:
        if len(self._memory) < MAX_IN_MEMORY or url in self._memory:
            self._memory[url] = version
        else:
            self._run("REPLACE INTO versions VALUES (?, ?)", (_key(url), encode(version)))

    def close(self) -> None:
        database, self._database, self._closed = self._database, None, True
        self.get = self._memory.get
        if database is not None:
            database.close()

    def _get_anywhere(self, url: str) -> str | None:
        if (version := self._memory.get(url)) is not None:
            return version
        row = self._run("SELECT version FROM versions WHERE url = ?", (_key(url),))
        return row[0].decode("utf-8", "surrogatepass") if row else None

    def _run(self, statement: str, values: tuple[object, ...]) -> Any:
        if self._closed:
            return None
        try:
            if self._database is None:
                self._open()
            return self._database.execute(statement, values).fetchone()
        except Exception as error:  # a full disk, or a Python built without SQLite
            self.close()
            self._warn(
                f"cannot keep the versions of over {MAX_IN_MEMORY:,} files ({error}), so the rest"
                " are validated at every read; free some disk, or pass cache_validate=False"
            )
            return None

    def _open(self) -> None:
        import sqlite3

        path = os.path.join(self._folder, f"versions-{os.urandom(8).hex()}") if self._folder else ""
        try:
            self._database = sqlite3.connect(path, isolation_level=None)
            self._database.executescript(_SETUP)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        self.get = self._get_anywhere


def _key(url: str) -> int:
    return xxh3_64_intdigest(encode(url)) - 2**63
