import collections
import os
import pickle
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from asyncload import AsyncDataset, File, Source
from asyncload._ipc.serialization import Packer, unpack
from asyncload._workers.collate import deferred_collate
from tests.loader.work import (
    augmented,
    bits,
    client,
    contents,
    dealer,
    ids,
    number,
    upload,
    write_files,
)

Point = collections.namedtuple("Point", "x y")


def test_len_drop_last_and_a_folder_as_source(make, paths):
    folder = os.path.dirname(paths[0])
    whole, dropped = make(folder, batch_size=16), make(folder, batch_size=16, drop_last=True)
    expected = [list(range(16)), list(range(16, 32)), list(range(32, 40))]
    assert (len(whole), ids(whole)) == (3, expected)
    assert (len(dropped), ids(DataLoader(dropped, batch_size=None))) == (2, expected[:2])


def test_items_keep_their_shape_and_unbatched_samples_convert_as_in_torch(make, paths):
    item = {"a": File(paths[1]), "b": [File(paths[2], 4, 8), File(paths[2], 60)], "label": "x"}
    assert list(make([item], None, batch_size=None)) == [
        {"a": contents(1), "b": [contents(2)[4:12], contents(2)[60:]], "label": "x"}
    ]
    sample = next(iter(make(paths, augmented, batch_size=None)))
    assert sample[0] == 0 and sample[1].dtype == torch.uint8


def test_neighbouring_ranges_share_a_request(make, s3):
    data = contents(0, 4000)
    url = s3.put("rows", data)
    rows = [File(url, at, 100) for at in range(0, 4000, 100)]
    dataset = make(rows, None, batch_size=40, sampler=range(39, -1, -1))
    assert list(dataset) == [[data[at : at + 100] for at in range(3900, -1, -100)]]
    assert s3.stats()["get"] == 1


def test_only_the_range_that_overruns_fails_among_its_neighbours(make, paths):
    rows = [File(paths[0], at, 30) for at in (0, 30, 60)]
    dataset = make(rows, len, on_error="skip")
    assert ids(dataset) == [[30, 30]]
    assert [error.index for error in dataset.errors] == [2]


def test_the_same_bits_for_any_workers_concurrency_and_budget(make, paths):
    def decode(data):
        import torch  # first imported here, in the middle of a sample

        return (*augmented(data), torch.rand(3))

    def transform(sample):
        return (*sample, random.gauss(0, 1), np.random.normal())

    def two_epochs(**options):
        dataset = make(paths, decode, transform=transform, shuffle=True, seed=5, **options)
        return [bits(dataset), bits(dataset)]

    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tobytes(),
            bits([[torch.get_rng_state()]]),
        )

    before = states()
    expected = two_epochs(num_workers=0)
    assert two_epochs(num_workers=1, io_concurrency=1, prefetch_bytes=1) == expected
    assert two_epochs(num_workers=3) == expected
    assert states() == before
    draws = [batch[2] for epoch in expected for batch in epoch]
    assert len(set(draws)) == len(draws)


def test_map_picks_files_afresh_each_epoch_and_only_those_are_read(make, s3):
    urls = upload(s3, 100)
    source = Source(list(range(4))).map(lambda clip: [File(u) for u in random.sample(urls, 2)])
    options = {"decode": lambda frames: np.array([number(f) for f in frames]), "seed": 1}
    dataset = make(source, sampler=[0, 1, 2, 3], **options)
    first = ids(dataset)
    assert s3.stats()["get"] == 8
    assert ids(dataset) != first
    assert ids(make(source, num_workers=0, **options)) == first


def test_one_batch_is_spread_over_the_workers(make, paths):
    def decode(data):
        time.sleep(0.03)
        return os.getpid()

    batches = ids(make(paths, decode, batch_size=20, num_workers=3))
    assert len(set(batches[1])) == 3


def test_one_worker_keeps_two_hundred_reads_in_flight(make, s3):
    urls = upload(s3, 600)
    s3.set(latency_ms=600, jitter=0)
    dataset = make("s3://data/", batch_size=50, num_workers=1, io_concurrency=200)
    assert sum(map(len, dataset)) == len(urls)
    assert 190 <= s3.stats()["peak_in_flight"] <= 210


def test_collate_and_worker_init_run_in_workers(make, paths):
    def init(worker):
        os.environ["WHO"] = f"{worker} of {get_worker_info().num_workers}"

    def collate(samples):
        return sum(samples), os.environ["WHO"], torch.zeros(2, 3, 4, 5).transpose(1, 3)

    total, who, tensor = next(
        iter(make(paths, collate_fn=collate, worker_init_fn=init, num_workers=1))
    )
    assert (total, who, tensor.stride()) == (6, "0 of 1", (60, 1, 5, 20))


@pytest.mark.parametrize(
    "sample",
    [
        lambda i: (i, i / 2, i > 1, str(i), bytes(i), np.float32(i), np.uint8(i)),
        lambda i: {"a": [np.full((2, 300), i, np.float16), np.array(i)], "b": Point(i, "y")},
        lambda i: collections.OrderedDict(a=np.arange(12).reshape(3, 4).T * i),
        lambda i: [torch.full((600,), i, dtype=torch.bfloat16), torch.tensor(i), torch.empty(0)],
        lambda i: [torch.ones(2, 3).T * i, torch.tensor([i > 1]), np.zeros((0, 2))],
        lambda i: [i if i else 0.5, np.ones(2, np.float32 if i else np.int16)],
        lambda i: str(i),
    ],
)
def test_the_default_collate_gives_what_torch_gives(sample):
    def same(ours, theirs):
        assert type(ours) is type(theirs)
        if isinstance(theirs, torch.Tensor):
            assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)
        elif isinstance(theirs, dict):
            same(list(ours.items()), list(theirs.items()))
        elif isinstance(theirs, list | tuple):
            for pair in zip(ours, theirs, strict=True):
                same(*pair)
        else:
            assert ours == theirs

    samples = [sample(i) for i in range(3)]
    packer = Packer({}).pack(deferred_collate(samples))
    memory = memoryview(bytearray(packer.size))
    packer.write(memory)
    same(unpack(memory, ()), default_collate(samples))


def test_kept_views_survive_later_batches_and_close(make, paths):
    dataset = make(paths, lambda data: np.full(100_000, data[0], np.uint8), prefetch_bytes=1)
    kept = [batch[1, 50_000:].numpy() for batch in dataset]
    for batch in dataset:
        batch.zero_()
    dataset.close()
    assert [set(view) for view in kept] == [{n} for n in range(1, 40, 4)]


def test_kept_labels_do_not_keep_images(make, paths):
    dataset = make(paths, lambda data: (np.zeros(100_000), number(data)))
    labels = [label for _, label in dataset]
    assert ids(labels)[-1] == [36, 37, 38, 39]
    assert len(client(dataset).process.leases.owners) == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_batch_alive_at_a_fork_is_not_reused_under_the_child(make, tmp_path):
    paths = write_files(tmp_path, 80)
    dataset = make(paths, lambda data: np.full(100_000, data[0], np.uint8), prefetch_bytes=1)
    batches = iter(dataset)
    first = next(batches).numpy()
    go, tell = os.pipe()
    if not (child := os.fork()):
        os.read(go, 1)
        os._exit(int(first[:, -1].tolist() != [0, 1, 2, 3]))
    del first
    assert sum(1 for _ in batches) == 19
    os.write(tell, b".")
    assert os.waitpid(child, 0)[1] == 0
    os.close(go)
    os.close(tell)


def test_pickling_and_refresh(make, paths):
    offset = [0]
    dataset = make(paths, lambda data: number(data) + offset[0])
    batches = iter(dataset)
    assert next(batches).tolist() == [0, 1, 2, 3]
    offset[0] = 100
    assert next(batches).tolist() == [4, 5, 6, 7]
    dataset.refresh()
    assert next(batches).tolist() == [108, 109, 110, 111]
    with pickle.loads(pickle.dumps(make(paths))) as copy:
        assert ids(copy)[1] == [4, 5, 6, 7]


def test_global_and_private_generators_draw_afresh_for_each_sample(make, paths, caplog):
    draw, private = random.random, np.random.default_rng(0)
    values = ids(make(paths, lambda data: draw(), num_workers=2))
    assert len({value for batch in values for value in batch}) == 40
    runs = [ids(make(paths, lambda data: private.random(), num_workers=n, seed=0)) for n in (0, 2)]
    assert runs[0] == runs[1] and len({value for batch in runs[0] for value in batch}) == 40
    assert private.random() == np.random.default_rng(0).random()
    assert not caplog.records


def test_a_memmap_travels_by_name(make, paths, tmp_path):
    np.save(tmp_path / "table.npy", np.arange(1_000_000))
    table = np.load(tmp_path / "table.npy", mmap_mode="r")[::-2]
    dataset = make(paths, lambda data: table[number(data)])
    assert ids(dataset)[0] == [999_999, 999_997, 999_995, 999_993]
    assert os.fstat(dealer(dataset)._code.fd).st_size < 100_000


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("decode", "jpeg"),
        ("transform", 3),
        ("batch_size", 0),
        ("num_workers", -1),
        ("num_workers", "many"),
        ("io_concurrency", 2.5),
        ("prefetch_bytes", "lots"),
        ("cache_size", "-5GB"),
        ("cache_decoded", "v1"),
        ("on_error", "ignore"),
        ("max_errors", -2),
        ("timeout", 0),
        ("pin_memory", "yes"),
        ("device", "gpu0"),
    ],
)
def test_a_bad_argument_is_named_and_quoted(paths, name, value):
    with pytest.raises((TypeError, ValueError)) as caught:
        AsyncDataset(paths, **{name: value})
    assert name in str(caught.value) and repr(value) in str(caught.value)


def test_a_collate_that_imports_torch_and_writes_in_place(make, paths):
    def collate(samples):
        import torch

        for sample in samples:
            sample *= 2
        return torch.from_numpy(np.concatenate(samples))

    assert ids(make(paths, lambda data: np.ones(1), collate_fn=collate)) == [[2] * 4] * 10


def test_one_huge_sample_in_each_kept_batch_does_not_use_up_the_address_space(make, paths):
    def decode(data):
        return np.zeros(10 if number(data) else 20_000_000, np.uint8)

    items = ([paths[1]] * 255 + [paths[0]]) * 25
    kept = list(make(items, decode, batch_size=256, collate_fn=lambda _: np.ones(100_000)))
    assert sum(batch.sum() for batch in kept) == 25 * 100_000


def test_ranks_that_keep_decoded_samples_fetch_each_file_once(make, s3, tmp_path):
    upload(s3, 20)
    s3.set(latency_ms=100)
    datasets = [make("s3://data/", cache_dir=tmp_path, cache_decoded="v1") for _ in range(2)]
    for dataset in datasets:
        dataset.prefetch()
    assert all(ids(dataset)[-1] == [16, 17, 18, 19] for dataset in datasets * 2)
    assert s3.stats()["get"] < 30


def test_the_seeding_that_saved_states_rely_on(make, paths):
    def draw(sample):
        return random.getrandbits(16), np.random.randint(2**16), torch.randint(2**16, ()).item()

    options = {"transform": lambda first: (*first, *draw(None)), "seed": 7, "num_workers": 0}
    dataset = make(paths, draw, batch_size=None, **options)
    dataset.set_epoch(2, 3)
    assert next(iter(dataset)) == [41297, 40607, 38501, 6363, 19005, 28781]
