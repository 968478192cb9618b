"""Many strings in two arrays, with no Python object for each."""

import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from asyncload._errors import redact
from asyncload._sources.storable import Rebuilt

Hasher = xxhash.xxh3_128

_CHUNK = 1 << 16
_QUERYLESS = ("/", "s3://", "s3a://", "gs://", "gcs://")


def scalars(array: NDArray[Any]) -> Any:
    """A view that indexes to Python numbers, three times as fast as the array would."""
    code: Any = array.dtype.char
    return np.ascontiguousarray(array).view(np.uint8).data.cast(code)


def common_start(texts: Collection[str]) -> str:
    return os.path.commonprefix([min(texts), max(texts)]) if texts else ""  # noqa: RUF071


def offsets_of(lengths: Sequence[int] | NDArray[Any]) -> NDArray[np.int64]:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:], dtype=np.int64)
    return offsets


def digest(hasher: Hasher, *parts: object) -> None:
    """Add arrays, and values with a stable repr, to a hash."""
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype.str}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            hasher.update(ascii(part).encode() + b"\0")


def fingerprint_of(*parts: object) -> str:
    hasher = Hasher()
    digest(hasher, *parts)
    return hasher.hexdigest()


class Strings(Rebuilt):
    """A sequence of strings that share two arrays.

    String `i` is `prefix`, then the UTF-8 in `data[offsets[i]:offsets[i + 1]]`.
    """

    kind = "strings"

    def __init__(self, data: NDArray[np.uint8], offsets: NDArray[Any], prefix: str = "") -> None:
        self.data = data
        self.offsets = offsets
        self.prefix = prefix
        self._data = scalars(data)
        self._offsets = scalars(offsets)

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Strings":
        prefix = common_start(texts)
        skip = len(prefix)
        data = bytearray()
        lengths = np.empty(len(texts), np.int64)
        for at in range(0, len(texts), _CHUNK):
            ends = [
                text[skip:].encode("utf-8", "surrogatepass") for text in texts[at : at + _CHUNK]
            ]
            lengths[at : at + _CHUNK] = list(map(len, ends))
            data += b"".join(ends)
        return cls(np.frombuffer(data, np.uint8), offsets_of(lengths), prefix)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> str:
        at = self._offsets
        return self.prefix + str(self._data[at[index] : at[index + 1]], "utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def take(self, indices: Sequence[int]) -> list[str]:
        """Shuffled indices miss the CPU's caches, and NumPy's gather waits for them together."""
        prefix, data, wanted = self.prefix, self._data, np.array(indices, np.int64)
        edges = zip(self.offsets[wanted].tolist(), self.offsets[wanted + 1].tolist(), strict=True)
        return [prefix + str(data[start:end], "utf-8", "surrogatepass") for start, end in edges]

    def digest(self, hasher: Hasher) -> None:
        digest(hasher, self.prefix, self.offsets, self.data)

    def digest_urls(self, hasher: Hasher) -> None:
        """As `digest`, less passwords and presigned queries, which differ from run to run."""
        plain = self.prefix.startswith(_QUERYLESS) or not self.holds_any("?@#")
        (self if plain else Strings.of([redact(url) for url in self])).digest(hasher)

    def holds_any(self, marks: str) -> bool:
        step = 1 << 20
        blocks = (bytes(self._data[at : at + step]) for at in range(0, len(self.data), step))
        return any(mark in self.prefix for mark in marks) or any(
            mark in block for block in blocks for mark in marks.encode()
        )
