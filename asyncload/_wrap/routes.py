"""Which of the names that user code opens are remote, and what the storage calls them."""

import os
import re
import sys
from collections.abc import Sequence
from functools import cache

from asyncload._storage.local import disk_kind
from asyncload._wrap import spool

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# pathlib and normpath drop one slash, and realpath puts the working folder in front as well.
_COLLAPSED = re.compile(r"(?:^|/)([a-z][a-z0-9+.-]+):/(?!/)")
_NAMES_A_SECRET = re.compile(r"CREDENTIALS|TOKEN_(FILE|PATH)|AWS_CONFIG_FILE|NETRC")
_SECRETS_AT_HOME = (
    *(".aws/", ".azure/", ".boto", ".config/", ".netrc", ".s3cfg", ".ssh/"),
    *(".cache/huggingface/token", ".cache/huggingface/stored_tokens"),
)
_MAX_FOLDERS = 100_000
_MAX_LINKS = 40


@cache
def is_scheme(name: str) -> bool:
    if name in ("s3", "s3a", "http", "https"):
        return True
    import fsspec

    return name in fsspec.available_protocols() and name not in ("file", "local", "data", "dir")


def as_url(name: str) -> str | None:
    """The URL that `name` spells, or None if it is a path."""
    if ":/" not in name:
        return None
    if _URL.match(name):
        return name
    match = _COLLAPSED.search(name)
    # Libraries ask whether `s3:/` is a mount, to tell a scheme from a Windows drive.
    if match is None or not is_scheme(match[1]) or match.end() == len(name):
        return None
    return f"{match[1]}://{name[match.end() :]}"


def is_path(resolved: str) -> bool:
    """Whether what `Routes.resolve` gave is on a mount, and so no URL."""
    return resolved[0] == "/"


def as_text(name: object) -> str | None:
    """A str, bytes or path object as a str. Descriptors and anything else give None."""
    if type(name) is str:
        return name
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else None


def _folders(paths: Sequence[str]) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.abspath(path), "") for path in paths)


class Routes:
    """Decides what is remote: URLs, and paths on a network filesystem or under `prefixes`.

    No decision touches a network filesystem, since that would cost the wait we are here to hide.
    """

    def __init__(self, prefixes: Sequence[str] = ()) -> None:
        self._prefixes = _folders([path for path in prefixes if not as_url(path)])
        # A bare host gets its slash, or it would match every host whose name starts alike.
        self._sites = tuple(url + "/" * (url.count("/") < 3) for url in filter(as_url, prefixes))
        # Python's own files stay out of the cache even when it is installed on a network share.
        self._system = _folders(["/proc", "/sys", os.path.dirname(os.__file__)])
        self._system += _folders([path for path in sys.path if path.endswith("-packages")])
        self._spool = _folders([spool.folder()])
        # So do credentials, which a client that is built on first use reads from a home folder.
        home = os.path.expanduser("~")
        named = [value for name, value in os.environ.items() if _NAMES_A_SECRET.search(name)]
        self._secrets = tuple(filter(os.path.isabs, named))
        self._secrets += tuple(os.path.join(home, name) for name in _SECRETS_AT_HOME)
        self._known: dict[str, bool] = {}

    def resolve(self, name: str) -> str | None:
        """The URL or absolute path to ask the I/O process for, or None to leave it to the OS."""
        if url := as_url(name):
            return url
        if not name or "\0" in name:
            return None
        path = name if name[0] == "/" else os.path.join(os.getcwd(), name)
        if path.startswith(self._secrets) or path.endswith("/.env"):
            return None
        return path if self._is_remote(path, _MAX_LINKS) else None

    def is_listed(self, url: str) -> bool:
        """Whether the user has said that a web address is a file, and not a call to a service."""
        return url.startswith(self._sites)

    def _is_remote(self, path: str, links: int) -> bool:
        folder, _, leaf = path.rpartition("/")
        if leaf == ".." or "/../" in path:
            return self._is_remote(os.path.normpath(path), links)
        if self._folder_is_remote(folder, links) or path + "/" in self._prefixes:
            return True
        try:
            target = os.readlink(path)
        except OSError:
            return False
        if not links or path.startswith(self._system):
            return False
        target = os.path.join(folder or "/", target).rstrip("/")
        return disk_kind(target or "/") == "network" or self._is_remote(target, links - 1)

    def _folder_is_remote(self, folder: str, links: int) -> bool:
        known = self._known.get(folder)
        if known is None:
            if len(self._known) >= _MAX_FOLDERS:
                self._known.clear()
            known = self._known[folder] = self._classify(folder, links)
        return known

    def _classify(self, folder: str, links: int) -> bool:
        inside = os.path.normpath(folder or "/").rstrip("/") + "/"
        if inside.startswith(self._spool):
            return False
        if inside.startswith(self._prefixes):
            return True
        if inside == "/" or inside.startswith(self._system):
            return False
        return disk_kind(inside) == "network" or self._is_remote(folder, links)
