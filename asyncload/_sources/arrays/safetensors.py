"""The header of a `.safetensors` file."""

import json

from asyncload._errors import DecodeError
from asyncload._sources.arrays.layout import ArrayLayout, StoredArray, counts, torch_element
from asyncload._sources.reader import MAX_HEADER, Reader, check_limit, check_range

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


async def safetensors_header(reader: Reader) -> dict[str, StoredArray]:
    length = int.from_bytes(await reader.read(0, 8), "little")
    check_limit("its header", length, MAX_HEADER)
    text = bytes(await reader.read(8, length))
    try:
        return {
            name: _stored_array(name, entry, 8 + length, reader.size)
            for name, entry in json.loads(text.decode()).items()
            if name != "__metadata__"
        }
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DecodeError("its safetensors header is malformed") from error


def _stored_array(name: str, entry: dict[str, object], base: int, size: int) -> StoredArray:
    element = torch_element(_DTYPES.get(str(entry["dtype"]), ""))
    if element is None:
        raise DecodeError(f"{name!r} has the dtype {entry['dtype']!r}, which torch lacks")
    shape = counts("sides", entry["shape"])
    if entry["dtype"] == "F4" and shape:  # torch counts these in pairs
        shape = (*shape[:-1], shape[-1] // 2)
    layout = ArrayLayout(element, shape)
    begin, end = counts("offsets", entry["data_offsets"])
    if end - begin != layout.nbytes:
        raise DecodeError(f"it is malformed: the shape and the size of {name!r} disagree")
    check_range(size, base + begin, layout.nbytes)
    return StoredArray(layout, base + begin)
