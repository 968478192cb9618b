"""Ordinary datasets, whose habits would defeat any guess at their state."""

import functools
import multiprocessing
import random
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset

import asyncload

N = 96


@pytest.fixture(autouse=True, scope="module")
def zarrs_loop():
    """zarr keeps a loop open for the life of the process, from its first use."""
    import zarr

    zarr.zeros(1)


@pytest.fixture
def paths(tmp_path):
    (tmp_path / "data").mkdir()
    for n in range(N):
        (tmp_path / f"data/{n}").write_bytes(b"%8d" % n)
    return [str(tmp_path / f"data/{n}") for n in range(N)]


@pytest.fixture
def load(tmp_path):
    made = []

    def load(dataset, batch_size=8, **options):
        made.append(
            asyncload.wrap(dataset, batch_size, num_workers=2, remote=tmp_path / "data", **options)
        )
        return made[-1]

    torch.manual_seed(0)
    yield load
    for loader in made:
        loader.close()


class Files:
    def __init__(self, paths, **attributes):
        self.paths = paths
        vars(self).update(attributes)

    def __len__(self):
        return len(self.paths)

    def read(self, index):
        with open(self.paths[index], "rb") as file:
            return int(file.read())

    def __getitem__(self, index):
        return self.read(index)


def flat(loader):
    return [sample for batch in loader for sample in batch.tolist()]


def wrong(got, want):
    assert len(got) == len(want)
    return sum(a != b for a, b in zip(got, want, strict=True))


# State, and changes between epochs


def test_a_loader_built_each_epoch_shuffles_and_augments_afresh(paths, load):
    class Augmented(Files):
        def __getitem__(self, index):
            return np.array([self.read(index), random.random()])

    dataset = Augmented(paths)
    first, second = (flat(load(dataset, shuffle=True)) for _ in range(2))
    assert wrong(first, second) > 0


def test_a_config_module_set_before_the_loader_reaches_the_samples(load, tmp_path, monkeypatch):
    (tmp_path / "my_data.py").write_text(
        "class CFG:\n    size = 224\n"
        "class Data:\n    def __len__(self): return 8\n"
        "    def __getitem__(self, i): return CFG.size\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_data", raising=False)
    import my_data

    my_data.CFG.size = 384  # from the command line
    assert set(flat(load(my_data.Data()))) == {384}


def test_a_class_level_memo_of_volumes_is_never_seen_half_filled(paths, load):
    class Slices(Files):
        volumes = {}  # noqa: RUF012

        def __getitem__(self, index):
            key = index // 8
            if key not in self.volumes:
                self.volumes[key] = []
                for n in range(3):
                    self.volumes[key].append(self.read(3 * key + n))
            return sum(self.volumes[key])

    assert wrong(flat(load(Slices(paths))), [index // 8 * 9 + 3 for index in range(N)]) == 0


def test_an_occasional_cutmix_into_a_reused_canvas_keeps_its_own_image(paths, load):
    class CutMix(Files):
        def __getitem__(self, index):
            self.canvas[:] = self.read(index)
            if index % 10 == 9:
                self.canvas[32:] = self.read(index - 5)
            return int(self.canvas[0, 0])

    assert wrong(flat(load(CutMix(paths, canvas=np.zeros((64, 64), int)))), range(N)) == 0


def test_staging_to_a_local_disk_leaves_no_empty_files(paths, load, tmp_path):
    ssd = tmp_path / "ssd"
    ssd.mkdir()

    class Staged(Files):
        def __getitem__(self, index):
            local = ssd / str(index)
            if not local.exists():
                self.misses += 1
                with open(local, "wb") as copy, open(self.paths[index], "rb") as original:
                    shutil.copyfileobj(original, copy)
            return np.fromfile(local, "u1").size

    sizes = flat(load(Staged(paths, misses=0)))
    assert (wrong(sizes, [8] * N), sum(not file.stat().st_size for file in ssd.iterdir())) == (0, 0)


def test_image_and_mask_crops_with_the_same_seed_stay_aligned(paths, load):
    class Crop:
        def __init__(self, seed):
            self.rng = np.random.default_rng(seed)

        def __call__(self, picture):
            return self.rng.integers(1000)  # the crop's offset

    class Pairs(Files):
        def __getitem__(self, index):
            return np.array([self.image_crop(self.read(index)), self.mask_crop(self.read(index))])

    images, masks = zip(
        *flat(load(Pairs(paths, image_crop=Crop(7), mask_crop=Crop(7)))), strict=True
    )
    assert wrong(images, masks) == 0


def test_boxes_converted_in_place_do_not_grow_each_epoch(paths, load):
    class Boxes(Files):
        def __getitem__(self, index):
            self.read(index)
            box = self.boxes[index]
            box[2:] += box[:2]  # xywh to xyxy
            return box.copy()

    loader = load(Boxes(paths, boxes=np.tile([10.0, 10, 5, 5], (N, 1))))
    assert [wrong(flat(loader), [[10, 10, 15, 15]] * N) for _ in range(3)] == [0, 0, 0]


@pytest.mark.parametrize("kind", ["array", "list", "dict"])
def test_labels_corrected_between_epochs_are_used(load, kind):
    labels = {
        "array": np.zeros(5000, int),
        "list": [0] * 5000,
        "dict": dict.fromkeys(range(5000), 0),
    }[kind]

    class Labels(Files):
        def __getitem__(self, index):
            return self.labels[index]

    loader = load(Labels(range(5000), labels=labels), 250)
    flat(loader)
    for index in random.Random(0).sample(range(5000), 25):
        labels[index] = 1
    assert sum(flat(loader)) == 25


def test_labels_changed_through_a_factory_s_dataset_are_used_or_refused(paths, load):
    class Labels(Files):
        def __getitem__(self, index):
            return self.labels[index]

    loader = load(lambda: Labels(paths, labels=[0] * N))
    flat(loader)
    try:
        loader.dataset.labels[:] = [1] * N
    except TypeError:
        return
    assert flat(loader) == list(loader.dataset.labels)


def test_mixup_switched_off_on_the_collate_fn_stops(paths, load):
    class Mixup:
        enabled = True

        def __call__(self, samples):
            return np.array([self.enabled] * len(samples))

    mixup = Mixup()
    loader = load(Files(paths), collate_fn=mixup)
    flat(loader)
    mixup.enabled = False
    assert sum(flat(loader)) == 0


@pytest.mark.parametrize("where", ["script's config", "class attribute", "300 datasets"])
def test_progressive_resizing(paths, load, where):
    class CFG:
        size = 128

    class Resized(Files):
        size = 128

        def __getitem__(self, index):
            return max(CFG.size, self.size)

    parts = [Resized(paths[:1]) for _ in range(300 if where == "300 datasets" else 8)]
    loader = load(ConcatDataset(parts))
    flat(loader)
    for holder in {"script's config": [CFG], "class attribute": [Resized], "300 datasets": parts}[
        where
    ]:
        holder.size = 224
    assert set(flat(loader)) == {224}


def test_a_step_counter_in_shared_memory_reaches_the_workers(load):
    class Curriculum(Files):
        def __getitem__(self, index):
            return int(self.step)

    dataset = Curriculum(range(800), step=torch.zeros(()).share_memory_())
    for batch in load(dataset):  # noqa: B007
        dataset.step += 1
    assert batch[-1] > 50
    del dataset.step  # and with it its descriptor


def test_a_sampler_hears_feedback_within_a_few_batches(paths, load):
    class Hardest:
        index = 0

        def __iter__(self):
            return (self.index for _ in range(6000))

    sampler = Hardest()
    for step, batch in enumerate(load(Files(paths), sampler=sampler)):
        time.sleep(0.05 if step < 30 else 0)  # training
        sampler.index = int(step >= 30)
        if batch[0] == 1:
            break
    assert step - 30 < 20


def test_pseudo_masks_rewritten_between_epochs_are_read(paths, load):
    loader = load(Files(paths))
    flat(loader)
    time.sleep(1)  # the model predicts new masks
    for n, path in enumerate(paths):
        Path(path).write_bytes(b"%8d" % (n + 1000))
    assert wrong(flat(loader), range(1000, 1000 + N)) == 0


def test_validation_noise_from_a_seeded_generator_is_the_same_each_epoch(paths, load):
    class Noisy(Files):
        def __getitem__(self, index):
            return self.read(index) + self.rng.normal()

    validation = load(Noisy(paths, rng=np.random.default_rng(0)))
    assert wrong(flat(validation), flat(validation)) == 0


def test_validation_is_not_moved_to_an_epoch_that_nobody_set(paths, load):
    class Masked(Files):  # the training set's class; only the training set gets set_epoch
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return self.read(index) + random.Random(f"{self.epoch} {index}").random()

    validation = load(Masked(paths, epoch=0))
    assert wrong(flat(validation), flat(validation)) == 0


def test_a_helper_that_can_be_closed_is_not_shared_between_samples(paths, load):
    class Reader:
        def close(self):
            pass

    class Labelled(Files):
        def __getitem__(self, index):
            if index >= 40:
                self.reader.label = index
            self.read(index)
            return self.reader.label if index >= 40 else index

    assert wrong(flat(load(Labelled(paths, reader=Reader()))), range(N)) == 0


def test_the_loader_s_set_epoch_reaches_the_dataset_whatever_else_changes(paths):
    class Scheduled(Files):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return self.epoch

    dataset, seen = Scheduled(paths, epoch=0, best_epoch=-1), []
    with asyncload.wrap(dataset, N, num_workers=1) as train:
        for epoch in range(4):
            train.set_epoch(epoch)
            seen += set(flat(train))
            dataset.best_epoch = epoch
    assert seen == [0, 1, 2, 3]


# Locks and shared values


def test_a_lock_held_around_a_read(paths, load):
    class Locked(Files):
        def __getitem__(self, index):
            with self.lock:
                return self.read(index)

    assert flat(load(lambda: Locked(paths, lock=threading.Lock()), timeout=10)) == list(range(N))


@pytest.mark.parametrize("factory", [False, True])
def test_an_epoch_in_a_multiprocessing_value(paths, load, factory):
    class Shared(Files):
        def __getitem__(self, index):
            return self.epoch.value

    epoch = multiprocessing.get_context("fork").Value("i", 0)
    loader = load((lambda: Shared(paths, epoch=epoch)) if factory else Shared(paths, epoch=epoch))
    flat(loader)
    epoch.value = 1
    assert set(flat(loader)) == {1}


@pytest.mark.skipif(
    sys.version_info >= (3, 12), reason="cached_property holds a lock only up to 3.11"
)
def test_a_cached_property_on_a_script_s_dataset(paths, load):
    class Normalised(Files):
        @functools.cached_property
        def mean(self):
            return self.read(5)

        def __getitem__(self, index):
            return self.read(index) - self.mean

    assert flat(load(Normalised(paths))) == [index - 5 for index in range(N)]


def test_a_size_drawn_at_each_batch_s_first_sample_holds_for_the_batch(paths, load):
    class MultiScale(Files):
        def __getitem__(self, index):
            if index % 8 == 0:
                self.size = random.randrange(10, 20)
            self.read(index)
            start = time.process_time()
            while time.process_time() - start < 0.004:  # decoding
                pass
            return np.zeros(self.size)

    assert len(list(load(MultiScale(paths, size=10)))) == N // 8


# The usual ways of reading a bucket


def reader(how):
    clients = []

    def read(url):
        if how == "boto3":
            import boto3

            clients[:] = clients or [boto3.client("s3")]
            return clients[0].get_object(Bucket="data", Key=url[10:])["Body"].read()
        if how == "fsspec":
            import fsspec

            with fsspec.open(url) as file:
                return file.read()
        if how == "pandas":
            import pandas

            return pandas.read_csv(url, header=None, encoding="latin1").iloc[0, 0]
        with ThreadPoolExecutor(2) as pool:
            return pool.submit(lambda: Path(url).read_bytes()).result()

    return read


@pytest.mark.slow
@pytest.mark.parametrize("how", ["boto3", "fsspec", "pandas", "thread pool"])
def test_the_usual_ways_to_read_s3_are_overlapped_and_cached(ambient_s3, tmp_path, how):
    urls, read = [ambient_s3.put(f"n/{n}.bin", b"%8d" % n) for n in range(48)], reader(how)
    ambient_s3.set(latency_ms=150)

    class Remote(Files):
        def __getitem__(self, index):
            return int(read(self.paths[index]))

    with asyncload.wrap(Remote(urls), 8, num_workers=2, cache_dir=tmp_path / "cache") as train:
        assert flat(train) == flat(train) == list(range(48))
    assert ambient_s3.stats()["peak_in_flight"] >= 8 and ambient_s3.stats()["bytes"] < 1.5 * 48 * 8


def test_zarr_chunks_on_a_mount_go_through_the_loader(tmp_path):
    import zarr

    zarr.create_array(tmp_path / "a.zarr", shape=(16, 4), chunks=(1, 4), dtype="f4")[:] = 1

    class Fields(Files):
        def __getitem__(self, index):
            return self.array[index]

    dataset = Fields(range(16), array=zarr.open(tmp_path / "a.zarr", mode="r"))
    with asyncload.wrap(dataset, 8, num_workers=1, remote=tmp_path) as train:
        list(train)
        assert train.stats().requests >= 16


def test_read_parquet_on_a_mount_goes_through_the_loader(tmp_path):
    import pandas

    for n in range(16):
        pandas.DataFrame({"a": [n]}).to_parquet(tmp_path / f"{n}.parquet")

    class Tables(Files):
        def __getitem__(self, index):
            return int(pandas.read_parquet(self.paths[index]).a[0])

    dataset = Tables([str(tmp_path / f"{n}.parquet") for n in range(16)])
    with asyncload.wrap(dataset, 8, num_workers=1, remote=tmp_path) as train:
        assert flat(train) == list(range(16))
        assert train.stats().bytes_read > 0


def test_tifffile_from_s3_only_checks_its_files_in_a_cached_epoch(ambient_s3, tmp_path):
    import tifffile

    tifffile.imwrite(tmp_path / "a.tif", np.zeros((8, 8), "u1"))
    urls = [ambient_s3.put(f"slides/{n}.tif", (tmp_path / "a.tif").read_bytes()) for n in range(32)]

    class Tiles(Files):
        def __getitem__(self, index):
            return tifffile.imread(self.paths[index])

    with asyncload.wrap(Tiles(urls), 8, num_workers=1, cache_dir=tmp_path / "cache") as train:
        list(train), list(train)
        time.sleep(1)
        ambient_s3.reset()
        list(train), list(train)
    stats = ambient_s3.stats()
    assert stats["bytes"] == 0 and stats["head"] + stats["get"] <= 3 * 32
    # tifffile resolves two folders for each of 64 samples. Each takes one listing a pass, or a few
    # if the worker and its scouts ask at the same moment.
    assert stats["list"] <= 16
