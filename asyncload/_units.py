"""Byte counts as people write them."""

import numbers
import re

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i)?)?b?\s*", re.IGNORECASE)


def parse_size(name: str, value: object) -> int:
    """Bytes from a number or a string. `GB` is 10**9 and `GiB` is 2**30."""
    advice = f"{name} must be a positive number of bytes or a string such as '200GB', got {value!r}"
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(advice)
    if isinstance(value, str):
        match = _SIZE.fullmatch(value)
        if not match:
            raise ValueError(advice)
        power = " kmgtp".index((match[2] or " ").lower())
        size = float(match[1]) * (1024 if match[3] else 1000) ** power
    else:
        size = float(value)
    if not 1 <= size < 2**63:
        raise ValueError(advice)
    return int(size + 0.5)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
