"""The functions that serialized samples refer to by name.

Neither they nor this module can be renamed: the names are inside decoded cache entries, and inside
the serialized items whose digests are those entries' keys.
"""

from collections.abc import Sequence
from typing import Any


def rebuild_tensor(data: Any, dtype: str, shape: tuple[int, ...], axes: Sequence[int] = ()) -> Any:
    """A tensor over `data`, with no copy."""
    import torch

    if not len(data):
        return torch.empty(shape, dtype=getattr(torch, dtype))
    tensor = torch.frombuffer(data, dtype=getattr(torch, dtype)).view(shape)
    # Detached, it is no view in autograd's eyes, like a tensor that torch allocated.
    return (tensor.permute(*axes) if axes else tensor).detach()


def known(number: int) -> Any:
    """Stands for a class or function that both sides have. The unpickler puts a look-up here."""
    raise NotImplementedError
