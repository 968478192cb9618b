"""Each adapted library gives what it does on a local file, with overlap and the cache."""

import os
import shutil

import numpy as np
import pytest

import asyncload
from tests.wrap.real import libraries
from tests.wrap.real.libraries import READERS, WRITERS
from tests.wrap.support import Calls, flat, in_worker, loader, samples

pytestmark = pytest.mark.filterwarnings("ignore")  # the libraries' own
COUNT = 40


def write(folder, name, count=1):
    first = folder / f"0.{name}"
    WRITERS[name](str(first))
    for number in range(1, count):
        shutil.copy(first, folder / f"{number}.{name}")
    return str(first)


@pytest.mark.parametrize("library", READERS)
def test_reads_overlap_and_are_cached(library, s3, places, tmp_path):
    (suffix, read), (local, mounted, bucket) = READERS[library], places
    if library == "decord" and os.uname().machine != "x86_64":
        pytest.skip("decord has no wheel for this processor")
    expected = read(write(local, suffix, COUNT))
    names = [f"{root}/{n}.{suffix}" for root in (bucket, mounted) for n in range(COUNT)]
    s3.set(latency_ms=100)
    s3.reset()
    dataset = Calls(lambda self, index: read(names[index]), len(names))
    options = {"batch_size": COUNT, "cache_dir": tmp_path, "sampler": list(range(len(names)))}
    with loader(dataset, **options) as wrapped:
        found = flat(wrapped)
        assert s3.stats()["peak_in_flight"] >= 16
        s3.reset()
        fetched = wrapped.stats().bytes_read
        found += flat(wrapped)
        assert s3.stats()["get"] == 0 and wrapped.stats().bytes_read == fetched
        assert fetched == len(names) * os.path.getsize(local / f"0.{suffix}")
        assert not wrapped.errors
    assert len(found) == 2 * len(names)
    for sample in found:
        np.testing.assert_array_equal(sample, expected)


@pytest.mark.parametrize("library", libraries.SLICES)
def test_a_large_file_is_not_downloaded_for_one_slice(library, s3, places):
    name, write_large, read = libraries.SLICES[library]
    write_large(path := str(places[0] / name))
    s3.reset()
    with loader(Calls(lambda *_: read(f"s3://data/{name}")), sampler=[0]) as wrapped:
        np.testing.assert_array_equal(flat(wrapped)[0], read(path))
    assert 0 < s3.stats()["bytes"] < os.path.getsize(path) / 4


def test_files_that_need_their_neighbours_still_find_them(places, s3, monkeypatch):
    import h5py
    import rasterio
    import SimpleITK

    local, mounted, bucket = places
    gdal = {"AWS_S3_ENDPOINT": s3.url, "AWS_HTTPS": "NO", "AWS_VIRTUAL_HOSTING": "FALSE"}
    for name, value in gdal.items():  # for its own client, which the raster is left to
        monkeypatch.setenv(name, value)
    write(local, "png")
    (local / "0.pgw").write_text("2\n0\n0\n-2\n101\n199\n")
    with h5py.File(local / "all.h5", "w") as file:
        layout = h5py.VirtualLayout((4, 4), "i8")
        layout[:] = h5py.VirtualSource(os.path.basename(write(local, "h5")), "x", (4, 4))
        file.create_virtual_dataset("x", layout)
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(libraries.GRID), local / "a.mhd")

    def read():
        corners = [rasterio.open(f"{root}/0.png").bounds.left for root in (mounted, bucket)]
        grids = libraries.with_h5py(f"{mounted}/all.h5"), libraries.with_itk(f"{mounted}/a.mhd")
        return corners, [grid.tolist() for grid in grids]

    assert in_worker(read) == ([100, 100], [libraries.GRID.tolist()] * 2)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_opencv_keeps_its_ways(places, tmp_path, num_workers):
    import cv2
    from cv2 import imread

    write(places[0], "mp4")
    real, scratch = cv2.imread, str(tmp_path / "scratch.png")

    def read():
        capture, seen = cv2.VideoCapture("s3://data/0.mp4"), []
        for value in (1, 2):
            cv2.imwrite(scratch, np.full((2, 2), value, np.uint8))
            seen.append(int(imread(scratch).max()))
        missing = cv2.imread(filename="s3://data/absent.png")
        return isinstance(capture, cv2.VideoCapture), capture.isOpened(), missing, seen

    options = {"remote": tmp_path, "cache_dir": tmp_path / "cache", "num_workers": num_workers}
    assert in_worker(read, **options) == (True, True, None, [1, 2])
    assert cv2.imread is real


def test_a_library_that_opens_urls_may_try_where_we_are_refused(refused, caplog):
    import av

    with pytest.raises(asyncload.DecodeError, match="HTTPForbiddenError"):
        samples(Calls(lambda *_: av.open(refused)))
    assert "left to make its own" in caplog.text
