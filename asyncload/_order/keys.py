"""A sampler's keys that are not plain indices, such as strings, tuples and lists."""

import operator
import pickle
from typing import Any

import cloudpickle
from xxhash import xxh3_64_intdigest

from asyncload._errors import AsyncloadError


class SamplerKey(int):
    """Takes an index's place on the way to a worker. Its value is a hash, and it prints as the key.

    The key itself stays pickled, so that the I/O process runs none of the user's code.
    """

    pickled: bytes
    text: str

    def __repr__(self) -> str:
        return self.text


def as_index(key: Any, *, batched: bool) -> int:
    """Unless samples are `batched`, an array is a list of indices even if it has only one."""
    try:
        if (batched or not getattr(key, "ndim", 0)) and abs(index := operator.index(key)) < 2**63:
            return index
    except TypeError:
        pass
    try:
        pickled = cloudpickle.dumps(key)
    except Exception as error:
        raise AsyncloadError(
            f"the sampler gave {key!r:.80}, which cannot be pickled for the workers: {error}"
        ) from error
    packed = SamplerKey(xxh3_64_intdigest(pickled) >> 1)
    packed.pickled, packed.text = pickled, f"{key!r:.80}"
    return packed


def as_key(index: Any) -> Any:
    """What the sampler gave."""
    return pickle.loads(index.pickled) if type(index) is SamplerKey else index
