import argparse
import asyncio
import bz2
import gzip
import lzma
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import asyncload
from asyncload import DecodeError, ReadError, Source, arrays
from asyncload._sources.reader import RemoteReader
from tests.formats.helpers import bits, put, read_all, saved, written, zip_of
from tests.support.stand_ins import ranged

X = np.arange(7 * 6, dtype=np.float32).reshape(7, 2, 3)
Y = np.arange(7)
T = torch.from_numpy(X)


def rows(array):
    return [bits(array[index, ...]) for index in range(len(array))]


@pytest.mark.parametrize(
    ("data", "key", "expected"),
    [
        (written(np.save, X), None, X),
        (written(np.save, Y), None, Y),
        (written(np.save, X.astype(">f8")), None, X.astype("f8")),
        (written(np.save, X[:0]), None, X[:0]),
        (written(np.save, X[:, :0]), None, X[:, :0]),
        (written(np.save, np.asfortranarray(X)), None, X),
        (written(np.savez, X), None, X),
        (written(np.savez, y=Y, x=X), "x", X),
        (safetensors.torch.save({"a": T, "b": T.bfloat16()}), "b", T.bfloat16()),
        (saved(T), None, X),
        (saved(T[2::2, :, 1:]), None, X[2::2, :, 1:]),
        (saved(T.transpose(1, 2)), None, X.transpose(0, 2, 1)),
        (saved(T.to(torch.float8_e5m2)), None, T.to(torch.float8_e5m2)),
        (saved({"train": [T + 1, T], "n": 7}), "train.1", X),
        (saved({"x": T, "args": argparse.Namespace(a=1)}), None, X),
    ],
    ids=lambda value: "",
)
def test_rows(tmp_path, data, key, expected):
    found = read_all(arrays(put(tmp_path, "file", data), key=key))
    assert bits(found) == rows(expected)
    assert all(type(row) is type(expected) for row in found)
    assert all(row.flags.writeable for row in found if isinstance(row, np.ndarray))


def test_tuples_and_dicts(tmp_path):
    x, y = put(tmp_path, "x.pt", saved(T)), put(tmp_path, "y.npy", written(np.save, Y))
    both = put(tmp_path, "both.npz", written(np.savez, x=X, y=Y))
    pairs = [list(pair) for pair in zip(rows(X), rows(Y), strict=True)]
    dicts = [{"a": a, "b": b} for a, b in pairs]
    assert bits(read_all(arrays((x, y)))) == pairs
    assert bits(read_all(arrays(both, key=("x", "y")))) == pairs
    assert bits(read_all(arrays({"a": x, "b": both}, key={"b": "y"}))) == dicts
    assert bits(read_all(arrays(both, key={"a": "x", "b": "y"}))) == dicts
    assert len(arrays((x, y))._table.spans([3], (0, 0))[0]) == 1  # labels cost no request


@pytest.mark.parametrize("dtype", ["uint16", np.uint16, torch.uint16])
@pytest.mark.parametrize(("window", "stride"), [(8, None), (9, 8), (3, 20), (50, 1)])
def test_windows_of_a_raw_file(tmp_path, dtype, window, stride):
    tokens = np.arange(50, dtype=np.uint16)
    source = arrays(put(tmp_path, "t", tokens.tobytes()), dtype=dtype, window=window, stride=stride)
    expected = np.lib.stride_tricks.sliding_window_view(tokens, window)[:: stride or window]
    assert bits(read_all(source)) == rows(expected)


def test_a_raw_file_with_a_header(tmp_path):
    path = put(tmp_path, "t.bin", b"abc" + np.arange(9, dtype="u2").tobytes())
    source = arrays(path, dtype="u2", offset=3, window=4)
    assert np.array(read_all(source)).tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_pattern_joins_shards(tmp_path):
    for shard, size in enumerate([250, 99, 0, 100]):
        np.full(size, shard, "u2").tofile(tmp_path / f"{shard}.bin")
    for pattern in "*.bin", "{0..3}.bin":
        source = arrays(tmp_path / pattern, dtype="uint16", window=100)
        assert [set(row) for row in read_all(source)] == [{0}, {0}, {3}]
    source.save(tmp_path / "saved")
    assert bits(read_all(Source.load(tmp_path / "saved"))) == bits(read_all(source))
    np.arange(3, dtype="u2").tofile(tmp_path / "[0].bin")
    assert len(arrays(tmp_path / "[0].bin", dtype="uint16")) == 3


def test_patterns_side_by_side(tmp_path, caplog):
    for shard, part in enumerate([slice(0, 3), slice(3, 7)]):
        np.save(tmp_path / f"x{shard}.npy", X[part])
        np.save(tmp_path / f"y{shard}.npy", Y[part])
    source = arrays((tmp_path / "x*.npy", tmp_path / "y*.npy"))
    assert bits(read_all(source)) == [list(pair) for pair in zip(rows(X), rows(Y), strict=True)]
    assert not caplog.text
    with pytest.raises(ValueError, match=r"float32\[2, 3\] in .*x0.npy and int64\[\] in .*y0.npy"):
        arrays(tmp_path / "*.npy")
    with pytest.raises(ValueError, match="same number of files"):
        arrays((tmp_path / "x*.npy", tmp_path / "y0.npy"))


def test_shards_are_opened_together_with_a_request_each(s3, monkeypatch):
    for shard in range(20):
        s3.put(f"t/{shard:02}.npy", written(np.save, X))
    everyone, fetch = asyncio.Barrier(20), RemoteReader.fetch

    async def fetch_together(*arguments):
        await asyncio.wait_for(everyone.wait(), 60)
        return await fetch(*arguments)

    monkeypatch.setattr(RemoteReader, "fetch", fetch_together)
    assert len(arrays("s3://data/t/*.npy", storage_options=s3.storage_options)) == 20 * len(X)
    assert s3.stats()["get"] == 20


def save_each(folder, names):
    """A file for each name, whose two rows hold the name's place in the list."""
    for number, name in enumerate(names.split()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        put(folder, name, written(np.save, np.full(2, number)))
    return [folder / name for name in names.split()]


@pytest.mark.parametrize(
    ("patterns", "xs", "ys"),
    [
        (("x/*", "y/*"), "x/1.npy x/10.npy x/2.npy", "y/1_y.npy y/10_y.npy y/2_y.npy"),
        (("x*", "y*"), "x-9 x-10 x-11", "y009 y010 y011"),
        (("x{9..10}", "y{10,09}"), "x9 x10", "y09 y10"),
        (("x/*", "y/*"), "x/cat.a x/cat-big.a x/dog.a", "y/cat_b y/cat-big_b y/dog_b"),
        (("*/x*", "*/y*"), "a1/x_2 a2/x_1 a2/x_2", "a1/y_2 a2/y_1 a2/y_2"),
        (("x/*", "y/*"), "x/resnet50_0 x/resnet50_1", "y/0 y/1"),
        (("x224_*", "y56_*"), "x224_0 x224_1", "y56_0 y56_1"),
        (("x/*", "y/*"), "x/images", "y/labels"),
        (("x1", "y2"), "x1", "y2"),
    ],
)
def test_shards_side_by_side_are_paired_by_name(tmp_path, patterns, xs, ys):
    count = len(save_each(tmp_path, xs))
    save_each(tmp_path, ys)
    pairs = np.array(read_all(arrays(tuple(tmp_path / pattern for pattern in patterns))))
    assert sorted(pairs.tolist()) == [[n, n] for n in range(count) for _ in range(2)]


@pytest.mark.parametrize(
    ("xs", "ys"),
    [
        ("x/0 x/1 x/2", "y/0_labels y/2_labels y/3_labels"),
        ("x/0 x/1", "y/1 y/2"),
        ("x/10 x/11", "y/20 y/21"),
        ("x/0", "y/1"),
        ("x/2023-01 x/2023-02", "y/2024-01 y/2024-02"),
        ("x/cat x/dog", "y/cat y/eel"),
        ("x/1 x/01", "y/1 y/001"),
    ],
)
def test_a_shard_with_no_partner_is_refused(tmp_path, xs, ys):
    pairs = zip(save_each(tmp_path, xs), save_each(tmp_path, ys), strict=True)
    with pytest.raises(ValueError, match="paired by name"):
        arrays({"x": tmp_path / "x/*", "y": tmp_path / "y/*"})
    assert len(sum(arrays(pair) for pair in pairs)) == 2 * len(xs.split())


@pytest.mark.parametrize(
    ("nest", "names"),
    [
        (list, "a0 a1"),
        (tuple, "a0 a1 a2"),
        (tuple, "shard0 shard1"),
        (tuple, "t-0.npy t-1.npy"),
        (tuple, "0/x.npy 1/x.npy"),
        (list, "part_9f86d081.npy part_c3ab8ff1.npy"),
    ],
)
def test_a_list_of_shards_is_refused_with_both_ways_to_read_it(tmp_path, nest, names):
    urls = nest(save_each(tmp_path, names))
    with pytest.raises(ValueError, match=r"look like shards.*train-\*.npy.*sum\(.*a dict"):
        arrays(urls)
    assert len(sum(map(arrays, urls))) == 2 * len(urls)
    assert read_all(arrays(dict(enumerate(urls))))[1] == {n: n for n in range(len(urls))}


def test_views_and_arrays_of_other_shapes_are_not_taken_for_shards(tmp_path):
    for nest, names in (tuple, "view1 view2"), (list, "x y"), (list, "x_part0 y_part0"):
        assert read_all(arrays(nest(save_each(tmp_path, names)))) == [(0, 1)] * 2
    layers = [put(tmp_path, f"layer-{n}", written(np.save, X[:, :n])) for n in range(3)]
    assert len(arrays(layers)) == len(X)


def test_numbers_that_begin_as_gzip_does_are_read(tmp_path):
    tokens = np.array([0x8B1F, 8, *range(500, 600)], "<u2")
    assert read_all(arrays(put(tmp_path, "t", tokens.tobytes()), dtype="<u2")) == tokens.tolist()


@pytest.mark.parametrize(
    ("client", "coding"), [({}, "gzip"), ({}, "br"), ({"block_size": 2**20}, "gzip")]
)
def test_tokens_that_are_served_encoded_are_not_read_as_numbers(gcs, client, coding):
    tokens = np.random.default_rng(0).integers(0, 500, 5000).astype(np.uint16).tobytes()
    if coding == "gzip":
        url = gcs.put("train.bin", gzip.compress(tokens), contentEncoding="gzip")
    else:
        url = f"{gcs.url}/train.bin"
        gcs.fault = lambda _, request: ranged(request, tokens, Content_Encoding=coding)
    with pytest.raises(asyncload.AsyncloadError, match="Content-Encoding"):
        arrays(url, dtype="uint8", window=100, storage_options=gcs.storage_options | client)


def test_windows_of_rows(tmp_path):
    source = arrays(put(tmp_path, "x.npy", written(np.save, X)), window=3, stride=2)
    assert bits(read_all(source)) == bits([X[0:3], X[2:5], X[4:7]])


@pytest.mark.parametrize(
    ("data", "options", "error", "cause"),
    [
        (written(np.savez_compressed, X), {}, DecodeError, "compressed.*np.savez"),
        (written(np.save, np.ones((900, 9), order="F")), {}, DecodeError, "ascontiguousarray"),
        (saved(torch.ones(9, 900).T), {}, DecodeError, "strided view"),
        (saved(T, _use_new_zipfile_serialization=False), {}, DecodeError, "before 1.6"),
        (written(np.save, X)[:-1], {}, DecodeError, "truncated"),
        (saved(T)[:-30], {}, DecodeError, "truncated"),
        (saved(torch.tensor(1)), {}, DecodeError, "no rows"),
        (saved({"n": 1}), {}, DecodeError, "no arrays"),
        (written(np.save, X) * 3, {}, DecodeError, "several arrays.*np.concatenate"),
        (written(np.save, X) + X.tobytes(), {}, DecodeError, "168 bytes follow"),
        (safetensors.torch.save({"a": T}) * 2, {}, DecodeError, "bytes follow"),
        (saved(T) * 2, {}, DecodeError, "several zips"),
        (written(np.savez, X) + written(np.savez, Y), {}, DecodeError, "several zips"),
        (gzip.compress(bytes(99)), {"dtype": "uint8", "offset": 16}, DecodeError, "gunzip"),
        (bz2.compress(bytes(99)), {"dtype": "uint8"}, DecodeError, "bunzip2"),
        (lzma.compress(bytes(99)), {"dtype": "uint8"}, DecodeError, "unxz"),
        (zip_of([("t.bin", bytes(99))]), {"dtype": "uint8"}, DecodeError, "is a zip"),
        (b"version https://git-lfs.github.com/spec/v1", {"dtype": "u2"}, DecodeError, "lfs pull"),
        (b"", {}, DecodeError, "dtype"),
        (bytes(7), {"dtype": "uint16"}, DecodeError, "whole number"),
        (bytes(8), {"dtype": "uint16", "window": 5}, DecodeError, "fewer than one window"),
        (bytes(8), {"dtype": "uint16", "offset": 10}, DecodeError, "fewer than offset"),
        (written(np.save, Y), {"dtype": "uint16"}, ValueError, "leave dtype out"),
        (written(np.savez, x=X, y=Y), {}, ValueError, "'x', 'y'"),
        (written(np.savez, x=X), {"key": "z"}, ValueError, "named 'z'"),
        (written(np.savez, x=X, y=Y[1:]), {"key": ("x", "y")}, ValueError, "same number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_file_and_the_cause(tmp_path, data, options, error, cause):
    with pytest.raises(error, match=cause) as caught:
        arrays(put(tmp_path, "culprit", data), **options)
    assert "culprit" in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 0},
        {"window": 1.5},
        {"stride": 2},
        {"dtype": "nope"},
        {"dtype": object},
        {"key": 1},
        {"offset": 8},
        {"offset": -1},
    ],
)
def test_bad_arguments_are_quoted(options):
    with pytest.raises((TypeError, ValueError)) as caught:
        arrays("absent.npy", **options)
    assert repr(*options.values()) in str(caught.value)


def test_a_signed_url_does_not_hide_a_safetensors_header(s3):
    s3.put("x.safetensors", safetensors.torch.save({"x": T}))
    with pytest.raises(ValueError, match="leave dtype out"):
        arrays(f"{s3.url}/data/x.safetensors?token=1", dtype="float32")


def test_missing_file_and_folder(tmp_path):
    for path in (tmp_path / "absent.npy", tmp_path):
        with pytest.raises(ReadError, match=path.name):
            arrays(path)


def test_save_and_pickle_keep_the_pin_but_not_the_listing(tmp_path):
    path = put(tmp_path, "x.pt", saved({"x": T.bfloat16(), "y": torch.arange(7)}))
    source = arrays(path, key=("x", "y"))
    source.save(tmp_path / "saved")
    listed, pinned = source[0][0]._span()[4:]
    assert listed == pinned is not None
    for again in (Source.load(tmp_path / "saved"), pickle.loads(pickle.dumps(source))):
        assert bits(read_all(again)) == bits(read_all(source))
        assert again[0][0]._span()[4:] == (None, pinned)
        assert again._table.fingerprint() == source._table.fingerprint()


def test_a_source_saved_by_version_1_opens():
    source = Source.load(Path(__file__).parent / "fixtures" / "arrays-v1.source")
    row, label = source[2]
    assert (len(source), row.url, row.start, row.length) == (3, "s3://data/x.npy", 160, 16)
    assert row._convert(np.ones(4, "<f4").tobytes()).tolist() == [1, 1, 1, 1]
    assert label == 2


def test_labels_that_a_source_holds_are_not_used_after_their_file_is_rewritten(tmp_path):
    x, y = put(tmp_path, "x.pt", saved(T)), put(tmp_path, "y.npy", written(np.save, Y))
    kept = arrays((x, y))
    kept.save(tmp_path / "saved")
    asyncload.AsyncDataset(kept).close()
    np.save(y, Y.astype("i2") + 1)
    for source in kept, Source.load(tmp_path / "saved"), (kept + kept)[3:].map(tuple).lazy():
        with pytest.raises(ReadError, match=r"y\.npy.*has changed"):
            asyncload.AsyncDataset(source)
