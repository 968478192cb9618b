"""A worker's side of `cache_decoded`."""

import os
from collections.abc import Callable
from typing import Any

from asyncload._cache.code_digest import code_digest
from asyncload._cache.old_digests import old_digests
from asyncload._ipc.protocol import DecodedEntry
from asyncload._ipc.serialization import Packer, loads
from asyncload._workers.io_client import IOClient
from asyncload._workers.seeding import generator_states

MISS = object()
_CHECKED_CALLS = 16  # comparing generator states is slow, so only the first calls are watched


class DecodedSamples:
    """Loads and stores decoded samples. It is made before the fork, and opened in each worker."""

    def __init__(self, decode: Callable[[Any], Any] | None) -> None:
        from asyncload._cache.decoded import Checked

        self._decode = decode or (lambda item: item)
        found = code_digest(decode)
        self._unknown = found.unknown
        # What cannot be told apart from other code serves only the workers that fork from here.
        self._digest = os.urandom(16).hex() if found.unknown else found.whole
        self._old_digests = old_digests(decode) if found.simple and not found.unknown else []
        self._checked = Checked()
        self._calls = 0

    def open(self, client: IOClient, classes: dict[str, Any]) -> None:
        """`classes` are those that came from the training process, by name."""
        from asyncload._cache.decoded import DecodedCache
        from asyncload._cache.store import Cache

        settings, warn = client.settings, client.warn
        self._cache = Cache(settings.cache_folders, settings.cache_size, warn)
        label = settings.cache_decoded or ""
        self._entries = DecodedCache(
            self._cache, label, self._digest, warn, self._checked, self._old_digests
        )
        if self._unknown:
            warn(
                f"decode uses a {self._unknown}, in which a change could not be noticed, so "
                "cache_decoded decodes again in every run. To keep its results, use that only in "
                "transform, or make it picklable."
            )
        self._warn = warn
        self._classes = classes
        # What can be imported goes by its import path, and so opens whatever else was sent.
        self._names = {
            id(value): name
            for name, value in classes.items()
            if name.startswith("__main__.") or "<locals>" in name
        }

    def decode(self, item: Any) -> Any:
        """Run the user's function, and warn if its result is random."""
        self._calls += 1
        if self._calls > _CHECKED_CALLS:
            return self._decode(item)
        before = generator_states()
        sample = self._decode(item)
        if any(old and old != new for old, new in zip(before, generator_states(), strict=True)):
            self._warn(
                "decode draws random numbers, and cache_decoded freezes them: every epoch sees "
                "the same draw. Move random augmentation to transform."
            )
        return sample

    def load(self, entry: DecodedEntry) -> Any:
        """The sample, or `MISS`."""
        found = self._entries.load(entry.key, entry.version)
        try:
            return loads(*found, self._classes) if found else MISS
        except Exception:  # a class that it holds has been renamed, say
            return MISS

    def store(self, entry: DecodedEntry, sample: Any) -> None:
        try:
            packer = Packer(self._names).pack(sample)
        except Exception as error:
            self._warn(f"what decode returns is not cached, as it cannot be pickled: {error}")
            return
        buffers = [buffer for buffer in packer.buffers if isinstance(buffer, memoryview)]
        self._entries.store(entry.key, entry.version, packer.pickled, buffers)

    def close(self) -> None:
        if hasattr(self, "_cache"):
            self._cache.close()
