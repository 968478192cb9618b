"""Each parser against the library that writes its format, and against damage."""

import collections
import contextlib
import io
import os
import pickle
import tarfile
import zipfile
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from asyncload import DecodeError, decoders
from asyncload._sources.archives.tar import tar_members
from asyncload._sources.archives.zip import unpack, zip_members
from asyncload._sources.reader import MemoryReader, finish
from tests.formats.helpers import bits, saved, tar_of, written, zip_of

decode = decoders.array()
quick = settings(max_examples=60)

parts = st.text("abcXYZ019 ._-=é猫%\n", min_size=1, max_size=45)
names = st.lists(parts, min_size=1, max_size=4).map("/".join)
bodies = st.binary(max_size=40) | st.sampled_from([511, 512, 513, 1024]).map(bytes)
members = st.dictionaries(names, bodies, max_size=6).map(lambda found: list(found.items()))
shapes = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
plain = hnp.scalar_dtypes() | hnp.byte_string_dtypes() | hnp.unicode_string_dtypes()
ndarrays = hnp.arrays(plain | hnp.array_dtypes(max_size=3), shapes)

SAFETENSORS = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 "
    "complex64 float8_e4m3fn float8_e5m2"
)
TORCH = SAFETENSORS + " complex128 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"


@st.composite
def tensors(draw, dtypes=TORCH, views=True):
    dtype, shape = getattr(torch, draw(st.sampled_from(dtypes.split()))), draw(shapes)
    count = int(np.prod(shape)) + 2
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    top = 2 if dtype == torch.bool else 256
    data = torch.randint(top, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    tensor = data.view(dtype)[2:].reshape(shape)
    if not views:
        return tensor.clone()
    if shape and draw(st.booleans()):
        tensor = tensor[::2].permute(draw(st.permutations(range(len(shape)))))
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor


def untar(data):
    found = finish(tar_members(MemoryReader(data)))
    return [(m.name, data[m.start : m.start + m.length]) for m in found]


def unzip(data):
    found = finish(zip_members(MemoryReader(data)))
    return [(m.name, unpack(data[m.start : m.start + m.length], *m[3:])) for m in found]


@quick
@given(members, st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
def test_tar(members, form):
    if form == tarfile.USTAR_FORMAT:
        members = [(f"{'d' * 120}/{name[-20:].strip('/')}", data) for name, data in members]
    assert untar(tar_of(members, format=form, pax_headers={"comment": "all"})) == members


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_member_too_large_for_octal(form):
    big, small = tarfile.TarInfo("big.bin"), tarfile.TarInfo("small.bin")
    big.size = 9 << 30
    head, tail = big.tobuf(form), small.tobuf(form) + bytes(1024)

    class Sparse:
        size = len(head) + big.size + len(tail)

        async def read(self, start, length):
            start -= big.size if start >= len(head) else 0
            return (head + tail)[start : start + length]

    found = finish(tar_members(Sparse()))
    assert [(m.name, m.length) for m in found] == [("big.bin", 9 << 30), ("small.bin", 0)]


@quick
@given(
    members,
    st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]),
    st.sampled_from([0, 5, 4070, 65535]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([b"", b"#!/bin/sh\n"]),
)
def test_zip(members, method, comment, stream, zip64, prefix):
    with mock.patch("zipfile.ZIP64_LIMIT", 8 if zip64 else zipfile.ZIP64_LIMIT):
        data = zip_of(members, method, b"c" * comment, stream, zip64)
    assert unzip(prefix + data) == members


@quick
@given(ndarrays, st.booleans(), st.sampled_from([(2, 0), (3, 0), None]))
@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_npy(array, fortran, version):
    array = array.copy("F" if fortran else "C")
    found = decode(written(np.lib.format.write_array, array, version))
    assert bits(found) == bits(array)
    assert found.flags.writeable and found.flags.c_contiguous and found.dtype.isnative


@quick
@given(st.lists(hnp.arrays(plain, shapes), max_size=3), st.booleans())
def test_npz(arrays, compressed):
    named = {f"a.{number}": array for number, array in enumerate(arrays)}
    data = written(np.savez_compressed if compressed else np.savez, **named)
    assert bits(decode(data)) == bits(named)


@quick
@given(st.dictionaries(parts, tensors(SAFETENSORS, views=False), max_size=3))
def test_safetensors(named):
    assert bits(decode(safetensors.torch.save(named, {"by": "test"}))) == bits(named)


@quick
@given(
    st.recursive(
        tensors() | st.integers() | st.text(max_size=3) | st.none(),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(parts, inner, max_size=3),
        max_leaves=4,
    ),
    st.sampled_from([2, 4]),
)
def test_pt(nest, protocol):
    assert bits(decode(saved(nest, pickle_protocol=protocol))) == bits(nest)


def test_pt_state_dicts_and_parameters():
    layer = torch.nn.Linear(2, 3)
    nest = collections.OrderedDict(state=layer.state_dict(), weight=layer.weight)
    found = decode(saved(nest))
    assert bits(found) == bits(nest)
    assert isinstance(found["weight"], np.ndarray)


@pytest.mark.parametrize("protocol", [2, 4])
def test_pt_plain_values_that_torch_loads_safely(protocol):
    values = [
        *(b"\0\xff", b"", bytearray(b"ab"), {1, (2, "x")}, 1 + 2j, collections.Counter("aab")),
        *(torch.float16, torch.bfloat16, torch.bool, torch.device("cuda:1"), {torch.int8: 1}),
    ]
    assert repr(decode(saved(values, pickle_protocol=protocol))) == repr(values)


def test_pt_tensor_with_attributes():
    tensor = torch.arange(3)
    tensor.note = "kept out"
    assert decode(saved(tensor)).tolist() == [0, 1, 2]


def test_pt_saved_without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        data = saved({"x": torch.arange(3)})
    finally:
        torch.serialization.set_crc32_options(True)
    assert decode(data)["x"].tolist() == [0, 1, 2]


def test_npy_header_from_python_2():
    array = np.ones((3, 2), [("a1L", "<i4")])
    data = written(np.save, array).replace(b"(3, 2), }  ", b"(3L, 2L), }")
    assert b"3L" in data and bits(decode(data)) == bits(array)


def test_pickles_are_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(DecodeError, match="mkdir"):
        decode(saved({"x": torch.ones(1), "y": Payload()}))
    with pytest.raises(DecodeError, match="Python objects"):
        decode(written(np.save, np.array([Payload()])))
    with pytest.raises(DecodeError, match=r"not a \.npy"):
        decode(pickle.dumps(Payload()))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x93NUMPY\x02\x00\xff\xff\xff\x7f{", "limit"),
        ((1 << 40).to_bytes(8, "little") + b"{}", "limit"),
        (saved(torch.ones(1).expand(1 << 40)), "limit"),
        (zip_of([("a/data.pkl", b"\x80\x02]r\xff\xff\xff\x7f.")]), "not allowed"),
        (zip_of([("a/data.pkl", pickle.dumps([], 2)[:-1] + b"h\x00a.")]), "limit"),
        (saved(torch.ones(2), _use_new_zipfile_serialization=False), "before 1.6"),
        (saved(torch.ones(2, dtype=torch.complex64).conj()), "conjugate"),
        (saved(torch.eye(2).to_sparse()), "a sparse tensor.*torch.load"),
        (saved(torch.ones(2, device="meta")), "a meta tensor"),
        (saved({torch.ones(2)}), "in a set"),
        (zip_of([("a/data.pkl", b"\x80\x02c__builtin__\nbytearray\nK\x09\x85R.")]), "malformed"),
    ],
    ids=[
        "npy",
        "safetensors",
        "expanded",
        "memo",
        "cycle",
        "legacy",
        "conjugate",
        "sparse",
        "meta",
        "set",
        "bytearray",
    ],
)
def test_refusals(data, cause):
    with pytest.raises(DecodeError, match=cause):
        decode(data)


@pytest.mark.parametrize(("size", "cause"), [(10, "corrupt"), (5 << 30, "limit")])
def test_zip_member_that_misstates_its_size(size, cause):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.bin", bytes(1 << 20))
        archive.filelist[0].file_size = size
    with pytest.raises(DecodeError, match=cause):
        unzip(out.getvalue())


PAIR = [("é" * 60 + ".txt", b"one" * 50), ("b.txt", b"two")]
WHOLE = {
    "tar": (untar, tar_of(PAIR)[: 7 * 512]),
    "zip": (unzip, zip_of(PAIR, zip64=True)),
    "npy": (decode, written(np.save, np.arange(6).reshape(2, 3))),
    "npz": (decode, written(np.savez_compressed, a=np.arange(6))),
    "safetensors": (decode, safetensors.torch.save({"a": torch.ones(2, 3)})),
    "pt": (decode, saved({"a": torch.ones(2, 3)})),
}


@pytest.mark.parametrize("kind", WHOLE)
def test_every_truncation_is_an_error(kind):
    parse, data = WHOLE[kind]
    assert len(parse(data))
    for length in range(len(data)):
        with pytest.raises(DecodeError):
            parse(data[:length])


@pytest.mark.parametrize("kind", WHOLE)
@pytest.mark.filterwarnings("ignore")  # a damaged .npy header is odd Python, or an odd dtype
def test_damage_raises_nothing_but_decode_errors(kind):
    parse, data = WHOLE[kind]
    random = np.random.default_rng(0)
    refused = 0
    for _ in range(1000):
        damaged = bytearray(data)
        damaged[random.integers(len(data))] = random.choice([0, 255, random.integers(256)])
        refused += 1
        with contextlib.suppress(DecodeError):
            parse(bytes(damaged))
            refused -= 1
    assert refused > 100
