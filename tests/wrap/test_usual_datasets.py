"""`wrap` yields exactly DataLoader's batches."""

import gc
import os

import pytest
import torch
from torch.utils.data import DataLoader

import asyncload
from tests.wrap import usual


def write(kinds, root):
    for kind in kinds:
        (root / kind.__name__).mkdir()
        kind.write(root / kind.__name__)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def expected_of(dataset, **options):
    batches = list(DataLoader(dataset, **options))
    for part in getattr(dataset, "parts", {}).values():
        for handle in (getattr(part, "archive", None), getattr(part, "file", None)):
            if handle is not None:
                handle.close()
    return batches


def test_datasets_on_a_network_folder(tmp_path):
    kinds = [usual.ImageFolder, usual.Frames, usual.Points, usual.Tensors]
    kinds += [usual.LazyH5, usual.Memmap, usual.Nested]
    write(kinds, tmp_path)
    dataset = usual.Together(kinds, tmp_path)
    with asyncload.wrap(dataset, remote=tmp_path, batch_size=4, num_workers=2) as loader:
        epochs = [list(loader), list(loader)]
        assert loader.dataset is dataset
        assert loader.collate_fn is torch.utils.data.default_collate
        assert len(loader) == 4
    assert_same(epochs, [expected_of(dataset, batch_size=4)] * 2)


def test_datasets_built_on_a_bucket(s3):
    kinds = [usual.ImageFolder, usual.Points, usual.Tar, usual.Zip, usual.Memmap, usual.Nested]
    write(kinds, s3.root / "data")
    s3.set(latency_ms=3)
    with asyncload.wrap(
        lambda: usual.Together(kinds, "s3://data"),
        batch_size=4,
        num_workers=2,
        storage_options=s3.storage_options,
    ) as loader:
        batches = list(loader)
    assert_same(batches, expected_of(usual.Together(kinds, s3.root / "data"), batch_size=4))


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # as such datasets do, they close nothing
def test_local_handles_that_a_factory_opened_are_not_shared_between_workers(tmp_path):
    kinds = [usual.Tar, usual.Zip]
    write(kinds, tmp_path)
    order = list(range(usual.COUNT)) * 40
    with asyncload.wrap(
        lambda: usual.Together(kinds, tmp_path), batch_size=20, sampler=order, num_workers=2
    ) as loader:
        batches = list(loader)
    assert_same(batches, expected_of(usual.Together(kinds, tmp_path), batch_size=20, sampler=order))
    del loader
    gc.collect()


def test_dataframe_with_padding_and_a_batch_sampler(tmp_path):
    usual.Clips.write(tmp_path)
    dataset = usual.Clips(tmp_path)
    options = {"batch_sampler": usual.Buckets(), "collate_fn": usual.pad}
    with asyncload.wrap(
        dataset, remote=[tmp_path], persistent_workers=True, prefetch_factor=4, **options
    ) as loader:
        assert loader.collate_fn is usual.pad
        assert_same(list(loader), expected_of(dataset, **options))


@pytest.mark.mount
def test_a_mount_is_recognised_even_behind_a_link(mount, tmp_path):
    from asyncload._storage import local
    from asyncload._wrap.routes import Routes

    local.forget()
    (tmp_path / "data").symlink_to(mount.path)
    (tmp_path / "file").symlink_to(mount.path / "a")
    routes = Routes()
    for path in (mount.path / "x/y", tmp_path / "data/x/y", tmp_path / "file"):
        assert routes.resolve(os.fspath(path)) == os.fspath(path)
    assert routes.resolve(os.fspath(tmp_path / "other")) is None
