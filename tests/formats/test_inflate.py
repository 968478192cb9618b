import io
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncload import DecodeError, decoders
from asyncload._sources.archives.zip import check_member, inflate


def run(body, size, crc):
    contents = inflate(memoryview(body), size)
    check_member(contents, size, crc)
    return bytes(contents)


@given(st.integers(0, 80_000), st.sampled_from([1, 2, 50, 256]), st.sampled_from([0, 1, 6, 9]))
def test_it_undoes_zlib_and_refuses_a_false_size_or_sum(size, values, level):
    data = np.random.default_rng(size).integers(values, size=size, dtype=np.uint8).tobytes()
    body, crc = zlib.compress(data, level, -15), zlib.crc32(data)
    assert run(body, size, crc) == data
    for stated in (
        (size + 1, crc),
        (size - 1 if size else 2, crc),
        (2**32 - 1, crc),
        (size, crc ^ 1),
    ):
        with pytest.raises(DecodeError, match="corrupt"):
            run(body, *stated)
    if size:
        with pytest.raises(DecodeError, match="corrupt"):
            run(body[: len(body) // 2], size, crc)


def test_the_most_compressible_data_is_within_the_bound():
    data = bytes(20_000_000)
    assert run(zlib.compress(data, 9, -15), len(data), zlib.crc32(data)) == data


def test_arrays_of_a_compressed_npz_are_writable_and_apart():
    values = np.arange(12.0).reshape(3, 4)
    forms = {"a": values, "b": values, "f": np.asfortranarray(values), "big": values.astype(">f8")}
    np.savez_compressed(file := io.BytesIO(), **forms)
    arrays = decoders.array()(file.getvalue())
    for array in arrays.values():
        assert np.array_equal(array, values) and array.flags.c_contiguous and array.dtype.isnative
        array += 1
