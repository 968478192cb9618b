"""Checking `cache_dir`."""

import os


def cache_folders(cache_dir: object) -> list[str]:
    """Absolute folders, or `[]` for no cache. The variable separates folders as `$PATH` does."""
    if cache_dir is None:
        cache_dir = [p for p in os.environ.get("ASYNCLOAD_CACHE_DIR", "").split(os.pathsep) if p]
        if any(path.startswith("//") for path in cache_dir[1:]):  # a URL, cut at its colon
            cache_dir = os.environ["ASYNCLOAD_CACHE_DIR"]
    folders = []
    for given in cache_dir if isinstance(cache_dir, list | tuple) else [cache_dir]:
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"cache_dir must be a folder or a list of folders, got {cache_dir!r}")
        path = os.fsdecode(given)
        if not path or "\0" in path or "://" in path:
            raise ValueError(f"cache_dir must be a folder on a local disk, got {given!r}")
        folders.append(os.path.abspath(os.path.expanduser(path)))
    return list(dict.fromkeys(folders))
