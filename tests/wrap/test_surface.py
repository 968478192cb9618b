"""What code does with a DataLoader, it can do with what `wrap` returns."""

import functools
import inspect
import io
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler
from torch.utils.data._utils.collate import default_collate_fn_map

import asyncload
from tests.wrap.support import Calls, flat, loader, samples

KEYS = Calls(lambda self, key: repr(key), 4)
NUMBERS = Calls(lambda self, index: index, 4)


def batches(dataset, num_workers=0, **options):
    with asyncload.wrap(dataset, num_workers=num_workers, **options) as wrapped:
        return list(wrapped)


def test_the_arguments_are_dataloaders_and_in_its_order():
    ours, theirs = (inspect.signature(f).parameters.values() for f in (asyncload.wrap, DataLoader))
    assert [(p.name, p.kind) for p in ours][: len(theirs)] == [(p.name, p.kind) for p in theirs]
    assert len(asyncload.wrap(NUMBERS, 2)) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2, "drop_last": True, "timeout": 5, "worker_init_fn": print},
        {"batch_size": 3},
        {"batch_size": None, "generator": torch.Generator(), "persistent_workers": True},
        {"batch_sampler": [[0, 1], [2]], "pin_memory": True, "collate_fn": sum, "in_order": False},
    ],
)
def test_attributes(options):
    options = {"num_workers": 1, "prefetch_factor": 3, **options}
    ours, theirs = asyncload.wrap(NUMBERS, **options), DataLoader(NUMBERS, **options)
    for name in inspect.signature(DataLoader).parameters.keys() - {"shuffle"}:
        mine, expected = getattr(ours, name), getattr(theirs, name)
        if name.endswith("sampler") and expected is not None:
            assert (len(mine), list(mine)) == (len(expected), list(expected))
        else:
            assert mine == expected, name
    assert len(iter(ours)) == len(theirs)


def test_assigning_attributes():
    with asyncload.wrap(NUMBERS, batch_size=2, num_workers=0) as wrapped:
        wrapped.collate_fn = sum
        assert list(wrapped) == [1, 5]
        wrapped.num_workers = 1
        assert list(wrapped) == [1, 5]
        assert wrapped.stats().workers == 1
        wrapped.collate_fn, wrapped.batch_size, wrapped.note = max, 2, "mine"
        assert list(wrapped) == [1, 3]
        with pytest.raises(ValueError, match="batch_size cannot be changed"):
            wrapped.batch_size = 3
        with pytest.raises(TypeError, match="collate_fn must be a function"):
            wrapped.collate_fn = 3


@pytest.mark.parametrize(
    "options",
    [
        {"batch_sampler": [[(320, 0), (320, 1)], [(416, 2), (416, 3)]]},
        {"sampler": BatchSampler(SequentialSampler(range(4)), 2, False), "batch_size": None},
        {"sampler": torch.arange(3).split(2), "batch_size": None},
        {"sampler": ["b", "a", -1, 99, 2**70, 0.5, None]},
    ],
    ids=["tuples", "lists", "tensors", "others"],
)
def test_a_sampler_may_give_any_key(options):
    assert batches(KEYS, **options) == list(DataLoader(KEYS, **options))


def test_keys_of_the_users_own_class_resume_and_are_named_in_errors():
    class Key(str):
        pass

    class NoLength:
        def __getitem__(self, key):
            return {"a": type(key) is Key, "b": 2}[key]

    with loader(NoLength(), sampler=list(map(Key, "abc")), batch_size=1) as wrapped:
        assert next(iter(wrapped)) == [True]
        wrapped.load_state_dict(wrapped.state_dict())
        rest = iter(wrapped)
        assert next(rest) == [2]
        with pytest.raises(asyncload.DecodeError, match="item 'c'") as caught:
            next(rest)
    assert caught.value.index == "c"


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"sampler": [0, 1, 2, 3, 4]}], ids=str)
def test_next_goes_on_after_a_bad_batch(options):
    dataset = Calls(lambda self, index: 6 // (index % 3 - 1), 5)
    with loader(dataset, batch_size=1, **options) as wrapped:
        for _ in range(2):
            steps, seen = iter(wrapped), []
            for _ in range(8):
                try:
                    seen += next(steps, [])
                except asyncload.DecodeError:
                    seen.append("bad")
            assert seen == [-6, "bad", 6, -6, "bad"]


def test_the_seeds_that_torch_shows_in_a_worker():
    def init(worker):
        import torch  # for the first time in this process

        info = torch.utils.data.get_worker_info()
        info.dataset.seeds = info.seed - worker, torch.initial_seed() - worker

    dataset = Calls(lambda self, index: self.seeds, 16)
    bases = set()
    for seed in (1, 2):
        options = {"worker_init_fn": init, "generator": torch.Generator().manual_seed(seed)}
        [(base, initial)] = set(samples(dataset, num_workers=2, batch_size=1, **options))
        assert 0 <= base == initial < 2**63
        bases.add(base)
    assert len(bases) == 2


def test_process_wide_settings_reach_the_workers(monkeypatch, request):
    class Box:
        pass

    noise, jpeg = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8), io.BytesIO()
    Image.fromarray(noise).save(jpeg, "JPEG")
    cut = jpeg.getvalue()[:-200]
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    monkeypatch.setitem(default_collate_fn_map, Box, lambda batch, **_: len(batch))
    monkeypatch.setitem(default_collate_fn_map, str, lambda batch, **_: "".join(batch))
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)

    def get(self, index):
        pixels = np.array(Image.open(io.BytesIO(cut)))
        return pixels, torch.ones(1), Box(), str(Image.MAX_IMAGE_PIXELS)

    [ours], [theirs] = batches(Calls(get, 2), 1, batch_size=2), DataLoader(Calls(get, 2), 2)
    torch.testing.assert_close(ours[:2], theirs[:2])
    assert ours[2:] == theirs[2:] == [2, "NoneNone"]


def test_an_iterable_dataset_is_pointed_to_records():
    class Stream(IterableDataset):
        def __iter__(self):
            yield 0

    for dataset in (Stream(), Stream):
        with pytest.raises((TypeError, asyncload.AsyncloadError), match=r"records\(pattern, read="):
            batches(dataset)


def test_a_library_that_saved_open_when_it_was_imported(s3, tmp_path, monkeypatch):
    (tmp_path / "saves_open.py").write_text(
        "class Reader:\n    ways = {None: (open, 'rb')}\n"
        "    def __call__(self, url):\n        opener, mode = self.ways[None]\n"
        "        with opener(url, mode) as file:\n            return file.read()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import saves_open

    monkeypatch.setitem(sys.modules, "saves_open", saves_open)
    url = s3.put("a", b"hello")
    assert samples(Calls(lambda self, _: self.read(url), read=saves_open.Reader()), s3) == [
        b"hello"
    ]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_reader_that_the_dataset_holds_is_hooked_too(s3, num_workers):
    url, enclosed = s3.put("a", b"hello"), open

    def get(self, index, default=open):
        ways = enclosed, default, self.plain, self.steps[0].bound
        return [way(url).read() for way in ways]

    steps = [Calls(None, bound=functools.partial(open, mode="r"))]
    dataset = Calls(get, plain=open, steps=steps)
    assert samples(dataset, s3, num_workers=num_workers) == [["hello"] * 4]
    with loader(dataset, s3, num_workers=num_workers) as wrapped:
        flat(wrapped)
        dataset.plain = mine = lambda url: io.StringIO("mine")
        assert flat(wrapped) == [["hello", "hello", "mine", "hello"]]
    assert dataset.plain is mine and open is enclosed is steps[0].bound.func
