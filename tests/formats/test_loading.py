"""Arrays and archives through the whole loader."""

import numpy as np
import pytest
import torch
from PIL import Image

import asyncload
from asyncload import DecodeError, ReadError, archives, arrays, decoders
from tests.formats.helpers import put, saved, tar_of, written, zip_of


@pytest.fixture(params=["local", "s3"])
def store(request, tmp_path, s3):
    """A function that stores a file and gives its URL, and the options that read it."""
    if request.param == "local":
        return lambda name, data: str(put(tmp_path, name, data)), None
    return s3.put, s3.storage_options


def epoch(source, decode=None, **options):
    with asyncload.AsyncDataset(source, decode, num_workers=1, **options) as dataset:
        return list(dataset)


def test_shuffled_rows_equal_what_was_saved(store):
    write, options = store
    x = torch.randn(100, 20, 16)
    urls = write("x.pt", saved(x)), write("y.npy", written(np.save, np.arange(100)))
    batches = epoch(arrays(urls, storage_options=options), batch_size=16, shuffle=True)
    rows, labels = (torch.cat(column) for column in zip(*batches, strict=True))
    assert sorted(labels.tolist()) == list(range(100)) != labels.tolist()
    assert torch.equal(rows, x[labels])


def test_bfloat16_rows_through_map(tmp_path):
    x = torch.randn(10, 4).bfloat16()
    source = arrays(put(tmp_path, "x.pt", saved(x))).map(lambda row: {"x": row})
    assert torch.equal(epoch(source, batch_size=10)[0]["x"], x)


def test_an_epoch_fetches_the_file_once_and_joins_neighbours(s3):
    x = torch.randn(400, 50, 64)
    url = s3.put("x.pt", data := saved(x))
    source = arrays(url, storage_options=s3.storage_options)
    opening = s3.stats()["bytes"]
    spans = source._table.spans(range(400), (0, 0))
    assert opening + sum(span[2] for (span,) in spans) <= 1.02 * len(data)
    s3.reset()
    # A list is not read ahead across epochs, so the counts are one epoch's.
    order = [list(range(first, first + 100)) for first in range(0, 400, 100)]
    assert torch.equal(torch.cat(epoch(source, batch_sampler=order)), x)
    assert s3.stats()["get"] < 100


def test_archives_shuffle_across_shards(store):
    write, options = store

    def members(numbers):
        for number in numbers:
            yield f"{number}.png", written(Image.new("L", (9, 9), number).save, "PNG")
            yield f"{number}.cls", b"%d" % number

    urls = [
        write("a.tar", tar_of(members(range(20)))),
        write("b.zip", zip_of(members(range(20, 40)))),
    ]
    source = archives(urls, storage_options=options)
    batches = epoch(source, decoders.auto(image=decoders.image(4)), batch_size=20, shuffle=True)
    assert sorted(torch.cat([batch["cls"] for batch in batches]).tolist()) == list(range(40))
    for batch in batches:
        assert batch["cls"].min() < 20 <= batch["cls"].max()
        assert list(batch["__key__"]) == [str(number) for number in batch["cls"].tolist()]
        assert (batch["png"] == batch["cls"].view(-1, 1, 1, 1)).all()


def test_shards_of_tokens_by_pattern(tmp_path):
    for shard in range(3):
        np.full(1000, shard, "u2").tofile(tmp_path / f"{shard}.bin")
    tokens = arrays(f"{tmp_path}/*.bin", dtype="uint16", window=100)
    [batch] = epoch(tokens, lambda row: int(row[0]), batch_size=30)
    assert batch.tolist() == [0] * 10 + [1] * 10 + [2] * 10


@pytest.mark.parametrize("pack", [tar_of, lambda members: zip_of(members, method=0)])
def test_taking_some_members_takes_no_more_requests(s3, pack):
    sizes = {"cls": 1, "json": 3000, "npy": 30_000, "jpg": 20_000}
    members = [(f"{n}.{name}", bytes(size)) for n in range(20) for name, size in sizes.items()]
    source = archives(s3.put("a", pack(members)), storage_options=s3.storage_options)
    s3.reset()
    # A list is not read ahead across epochs, so the counts are one epoch's.
    some = source.map(lambda sample: (sample["jpg"], sample["cls"]))
    assert len(epoch(some, len, batch_sampler=[[n] for n in range(20)])) == 20
    assert s3.stats()["get"] == 20


def test_a_file_rewritten_after_opening_is_not_misread(store):
    write, options = store
    source = arrays(write("x.npy", written(np.save, np.zeros((8, 4)))), storage_options=options)
    write("x.npy", written(np.save, np.ones((9, 5))))
    with pytest.raises(ReadError, match=r"x\.npy"):
        epoch(source, batch_size=4)


def test_corrupt_contents_name_the_file(tmp_path):
    data = zip_of([("a.txt", b"hello")], method=0).replace(b"hello", b"jello")
    with pytest.raises(DecodeError, match=r"(?s)(?=.*bad\.zip).*checksum"):
        epoch(archives(put(tmp_path, "bad.zip", data)), batch_size=1)
    with pytest.raises(DecodeError, match=r"(?s)(?=.*bad\.jpg).*not an image"):
        epoch([put(tmp_path, "bad.jpg", b"<html>")], decoders.image(), batch_size=1)
