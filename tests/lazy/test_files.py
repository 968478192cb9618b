"""Lazy files in a dataset: what `decode` gets, and what that costs at the server."""

import io
import os
import pickle
import random
import signal
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import h5py
import numpy as np
import pytest
import soundfile
import tifffile

import asyncload
from asyncload import DecodeError, File, ReadError, Source, decoders
from asyncload._cli import main
from asyncload._ipc.protocol import PAGE_BYTES
from asyncload._workers import lazy_files
from asyncload._workers.io_client import IOClient
from tests.formats.helpers import tar_of, written, zip_of
from tests.lazy.media import RATE, film, frames_of, recording, sound, sweep

DATA = random.Random(0).randbytes(40 * PAGE_BYTES + 123)
FIXTURE = Path(__file__).parent / "lazy-source.index"


def piece(item):
    file, start, length = item
    file.seek(start)
    return file.read(length)


def pieces(url, *ranges):
    return [(File(url, lazy=True), start, length) for start, length in ranges]


@pytest.fixture
def load(make, s3):
    def run(source, decode=piece, **options):
        options = {"batch_size": 16, "num_workers": 1, "collate_fn": list} | options
        with make(source, decode, **options) as dataset:
            return [sample for batch in dataset for sample in batch]

    return run


def calls_on(file, seed):
    draw, results = random.Random(seed), []
    for _ in range(60):
        name, *args = draw.choice(
            [
                ("seek", draw.randrange(len(DATA) + 1000)),
                ("seek", -draw.randrange(1000), os.SEEK_END),
                ("read", draw.randrange(200_000)),
                ("readinto", bytearray(draw.randrange(100_000))),
                ("readline",),
                ("tell",),
            ]
        )
        results.append((getattr(file, name)(*args), args))
    return results, file.read()


@pytest.mark.parametrize("store", ["s3", "http", "path", "fsspec"])
def test_any_sequence_of_calls_matches_a_real_file(store, load, s3):
    s3.put("a.zip", zip_of([("a", DATA)], zipfile.ZIP_STORED))
    url = {
        "s3": s3.put("a", DATA),
        "http": f"{s3.url}/data/a",
        "path": str(s3.root / "data" / "a"),
        "fsspec": f"zip://a::file://{s3.root}/data/a.zip",
    }[store]
    items = [(File(url, lazy=True), 0), (File(url, 70_000, 300_000, lazy=True), 1)]
    found = load(items, lambda item: calls_on(*item), num_workers=0)
    assert found == [calls_on(io.BytesIO(DATA), 0), calls_on(io.BytesIO(DATA[70_000:370_000]), 1)]


def test_libraries_accept_it_and_print_nothing(load, s3, folder, capfd):
    grid = np.random.default_rng(0).integers(0, 255, (1024, 1024), np.uint8)
    with h5py.File(hdf5 := io.BytesIO(), "w") as file:
        file.create_dataset("x", data=grid, chunks=(64, 64), compression="gzip")
    video = film("h264.mp4", folder, 600, 40)
    files = {
        "h5": hdf5.getvalue(),
        "tif": written(tifffile.imwrite, grid, tile=(64, 64), compression="zlib"),
        "zip": zip_of([(str(row), grid[row : row + 64].tobytes()) for row in range(0, 1024, 64)]),
        "flac": sound("flac", 60),
        "mp4": video,
    }

    def decode(item):
        file, kind, at = item
        if kind == "h5":
            with h5py.File(file) as opened:
                return opened["x"][64 * at : 64 * at + 64, 100:200]
        if kind == "tif":
            return tifffile.imread(file, maxworkers=2)[at]
        if kind == "zip":
            return np.frombuffer(zipfile.ZipFile(file).read(str(64 * at)), np.uint8)
        if kind == "flac":
            return soundfile.read(file, 80_000, 100_000 * at)[0]
        with av.open(file) as container:
            container.seek(2_000_000 * at)
            return next(container.decode(video=0)).to_ndarray(format="rgb24")

    urls = {kind: s3.put(f"a.{kind}", data) for kind, data in files.items()}
    cases = [(kind, at) for at in range(8) for kind in files]
    s3.set(latency_ms=10)
    capfd.readouterr()
    found = load([(File(urls[kind], lazy=True), kind, at) for kind, at in cases], decode)
    assert capfd.readouterr().err == ""
    for sample, (kind, at) in zip(found, cases, strict=True):
        assert np.array_equal(sample, decode((io.BytesIO(files[kind]), kind, at)))


@pytest.fixture
def press_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def read_with_soundfile(file):
    with soundfile.SoundFile(file) as opened:
        opened.seek(16000 * 50)
        return len(opened.read(16000))


def read_with_av(file):
    with av.open(file) as container:
        return min(16000, sum(frame.samples for frame in container.decode()))


@pytest.mark.parametrize("decode", [read_with_soundfile, read_with_av])
def test_ctrl_c_while_a_library_waits_for_a_lazy_block_is_not_lost(
    decode, make, s3, monkeypatch, press_ctrl_c
):
    def wait(client, event):
        monkeypatch.setattr(IOClient, "_wait", real_wait)
        press_ctrl_c()

    real_wait = IOClient._wait
    monkeypatch.setattr(lazy_files, "_MAX_VOID_BYTES", 0)  # so that a read waits
    monkeypatch.setattr(IOClient, "_wait", wait)
    files = [File(s3.put("a.wav", sound("wav", 60)), lazy=True)]
    with make(files, decode, batch_size=None, num_workers=0) as train:
        with pytest.raises(KeyboardInterrupt):
            next(iter(train))
        assert list(train) == [16000]


def test_ctrl_c_while_soundfile_reads_from_memory_is_not_lost(make, s3, press_ctrl_c):
    class Interrupted(io.BytesIO):
        def readinto(self, buffer):
            if self.tell() > 16000:
                press_ctrl_c()
            return super().readinto(buffer)

    def decode(data):
        return read_with_soundfile(Interrupted(data))

    files = [s3.put("a.wav", sound("wav", 60))]
    with make(files, decode, num_workers=0) as train, pytest.raises(KeyboardInterrupt):
        next(iter(train))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("container", "codec"), [("mp4", "aac"), ("matroska", "libopus"), ("ogg", "libopus")]
)
def test_the_sound_of_a_clip_fetches_only_its_part(container, codec, load, s3, capfd):
    noise = np.random.default_rng(0).integers(0, 255, (1200, 64, 64, 3), "u1")
    pictures = () if container == "ogg" else noise
    data = recording(container, codec, np.tile(sweep(1), 120), pictures, bit_rate=192_000)
    read = decoders.audio()
    capfd.readouterr()
    [found] = load([File(s3.put("v", data), lazy=True)], lambda f: read(f, offset=60, duration=1))
    assert s3.stats()["bytes"] < len(data) / 3 and capfd.readouterr().err == ""
    assert found.shape == (1, RATE) and np.array_equal(found, read(data, offset=60, duration=1))


def test_items_may_mix_lazy_and_ordinary_files(load, s3):
    big, small = s3.put("big", DATA), s3.put("small", b"label")

    def decode(item):
        return [part if isinstance(part, bytes) else ("lazy", part.read(3)) for part in item]

    lazy, plain = File(big, lazy=True), File(small)
    items = [[lazy, plain, File(small, lazy=True)], [plain, plain], [lazy]]
    expected = [
        [("lazy", DATA[:3]), b"label", ("lazy", b"lab")],
        [b"label"] * 2,
        [("lazy", DATA[:3])],
    ]
    assert list(Source(items)) == items
    assert load(items, decode) == expected
    assert load(Source(range(3)).map(items.__getitem__), decode) == expected
    assert load(Source([[plain]]).lazy() + Source([[plain]]), decode) == [
        [("lazy", b"lab")],
        [b"label"],
    ]
    assert s3.stats()["bytes"] < 4 * PAGE_BYTES


def test_members_of_archives(load, s3):
    members = [("0.bin", DATA), ("0.cls", b"7"), ("0.empty", b""), ("1.bin", DATA[::-1])]
    s3.put("a.tar", tar_of(members))
    s3.put("b.zip", zip_of(members, zipfile.ZIP_STORED))
    s3.put("c.zip", zip_of([("0.bin", DATA[:9000]), ("0.cls", b"7")]))
    source = asyncload.archives("s3://data/*").lazy()
    s3.reset()

    def decode(sample):
        file = sample.pop("bin")
        return file.seek(-4, os.SEEK_END) + 4, file.read(), decoders.auto()(sample)

    first = len(DATA), DATA[-4:], {"__key__": "0", "cls": 7, "empty": b""}
    second = len(DATA), DATA[3::-1], {"__key__": "1"}
    deflated = 9000, DATA[8996:9000], {"__key__": "0", "cls": 7}
    assert load(source, decode) == [first, second, first, second, deflated]
    assert s3.stats()["bytes"] < 10 * PAGE_BYTES


def test_rows_of_arrays_stay_arrays(load, s3):
    source = asyncload.arrays(s3.put("a.npy", written(np.save, np.arange(6).reshape(3, 2))))
    assert np.array(load(source.lazy(), None)).tolist() == [[0, 1], [2, 3], [4, 5]]


def test_the_mark_is_saved_and_pickled_and_leaves_other_files_alone(tmp_path):
    lazy, plain = File("s3://b/a.wav", lazy=True), File("s3://b/a.wav")
    assert lazy != plain and repr(lazy) == "File('s3://b/a.wav', lazy=True)"
    assert b"lazy" not in pickle.dumps(plain) and pickle.loads(pickle.dumps(lazy)).lazy
    source = Source([(lazy, 1), (plain, 2)]) + Source(["s3://b/a.wav"]).lazy()
    source.save(tmp_path / "saved")
    copies = (
        Source.load(tmp_path / "saved"),
        Source.load(FIXTURE),
        pickle.loads(pickle.dumps(source)),
    )
    for copy in copies:
        assert list(copy) == [(lazy, 1), (plain, 2), lazy]
    with pytest.raises(TypeError, match="lazy must be True or False"):
        File("a", lazy="yes")


def segment(item):
    return decoders.audio(mono=True)(item[0], offset=item[1], duration=5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "opus"])
def test_the_bytes_of_a_segment(kind, load, s3):
    """Each is alone in its file, so it shares nothing and pays for the header."""
    data = sound(kind, 600 if kind in ("wav", "flac") else 240)
    offsets = [3 + 14.7 * number for number in range(16)]
    s3.put("0", data)
    for number in range(1, 16):
        os.link(s3.root / "data" / "0", s3.root / "data" / str(number))
    s3.set(latency_ms=150)
    items = [(File(f"s3://data/{n}", lazy=True), offset) for n, offset in enumerate(offsets)]
    for sample, offset in zip(load(items, segment), offsets, strict=True):
        assert np.array_equal(sample, segment((data, offset)))
    limit = {"wav": 2 * 160_000 + 256_000, "flac": len(data) / 10}.get(kind, len(data) / 2)
    assert s3.stats()["bytes"] / 16 <= limit
    assert s3.stats()["peak_in_flight"] >= 16


@pytest.mark.slow
@pytest.mark.parametrize("name", ["h264.mp4", "faststart.mp4", "h264.mkv"])
def test_clips_cost_little_and_are_the_same_however_they_are_loaded(
    name, load, s3, folder, tmp_path
):
    data = film(name, folder, 3000, 40)
    s3.put("0", data)
    for number in range(1, 16):
        os.link(s3.root / "data" / "0", s3.root / "data" / str(number))
    source, decode = asyncload.files("s3://data/"), decoders.video(16, stride=4, clip="random")
    options = {"seed": 1, "cache_dir": tmp_path}
    s3.set(latency_ms=150)
    s3.reset()
    cold = load(source.lazy(), decode, **options)
    assert s3.stats()["bytes"] / 16 <= len(data) / 10
    assert s3.stats()["peak_in_flight"] >= 16
    s3.set(latency_ms=0)
    whole = frames_of(data)[0]
    for clip in cold:
        first = (whole == clip[0]).all(axis=(1, 2, 3)).argmax()
        assert np.array_equal(clip, whole[first::4][:16])
    assert np.array_equal(cold, load(source, decode, seed=1, num_workers=0))


def test_a_header_is_fetched_once_for_all_workers(load, s3):
    url = s3.put("a", DATA)
    s3.set(latency_ms=20)
    ranges = [(n % 8 * 4 * PAGE_BYTES + 2 * PAGE_BYTES, 10) for n in range(64)]

    def decode(item):
        return piece((item[0], len(DATA) - 10, 10)) + piece(item)

    found = load(pieces(url, *ranges), decode, num_workers=2)
    assert found == [DATA[-10:] + DATA[start : start + 10] for start, _ in ranges]
    assert (s3.stats()["head"], s3.stats()["bytes"]) == (1, 9 * PAGE_BYTES + 123)


def test_the_cache_keeps_blocks_and_serves_them_without_storage(load, s3, tmp_path):
    url, page = s3.put("a", DATA), PAGE_BYTES
    first = pieces(url, (5 * page + 7, 3 * page))
    assert load(first, cache_dir=tmp_path) == [DATA[5 * page + 7 : 8 * page + 7]]
    s3.reset()
    overlapping = pieces(url, (7 * page, 3 * page))
    assert load(overlapping, cache_dir=tmp_path) == [DATA[7 * page : 10 * page]]
    assert s3.stats()["bytes"] == page
    s3.reset()
    found = load(first + overlapping, cache_dir=tmp_path, cache_validate=False)
    assert found == [DATA[5 * page + 7 : 8 * page + 7], DATA[7 * page : 10 * page]]
    assert s3.stats()["connections"] == 0
    s3.put("a", DATA[::-1])
    assert load(overlapping, cache_dir=tmp_path) == [DATA[::-1][7 * page : 10 * page]]


def test_a_repeat_of_the_same_clips_fetches_nothing(make, load, s3, folder, tmp_path):
    s3.put("a.mp4", film("h264.mp4", folder, 3000, 40))
    source = asyncload.files("s3://data/").lazy().subset([0] * 8)
    decode, options = decoders.video(8, clip="random"), {"seed": 1, "cache_dir": tmp_path}
    s3.set(latency_ms=20)
    with make(source, decode, batch_size=16, num_workers=1, collate_fn=list, **options) as dataset:
        (cold,) = dataset
        list(dataset)  # the repeat reads ahead into this epoch, which has other clips
    source = asyncload.files("s3://data/").lazy().subset([0] * 8)  # a listing serves one pass
    s3.reset()
    assert np.array_equal(cold, load(source, decode, num_workers=2, **options))
    assert s3.stats()["connections"] == 0


def test_a_file_that_is_cached_whole_serves_its_ranges(load, s3, tmp_path, caplog):
    url, cache = s3.put("a", DATA), tmp_path / "cache"
    source = Source(pieces(url, (1_000_000, 200_000), (len(DATA) - 5, 10)))
    source.save(tmp_path / "saved.index")
    assert not main(
        ["cache", "warm", "--saved", str(tmp_path / "saved.index"), "--cache-dir", str(cache)]
    )
    assert s3.stats()["bytes"] == len(DATA)
    expected = [DATA[1_000_000:1_200_000], DATA[-5:]]
    s3.reset()
    assert load(source, cache_dir=cache, cache_validate=False) == expected
    assert s3.stats()["connections"] == 0
    assert load([File(url, 9, 5)], bytes, cache_dir=cache) == [DATA[9:14]]
    assert s3.stats()["bytes"] == 0

    [segment] = [path for path in cache.rglob("*.seg") if path.stat().st_size > len(DATA)]
    with segment.open("r+b") as file:
        file.seek(1_100_000)
        file.write(b"rot")
    assert load(source, cache_dir=cache) == expected
    assert s3.stats()["bytes"] and "damaged" in caplog.text


def test_decoded_samples_are_cached_under_the_files_version(load, s3, tmp_path):
    source = pieces(s3.put("a", DATA), (500_000, 9))
    options = {"cache_dir": tmp_path, "cache_decoded": "v1"}
    s3.set(latency_ms=10)
    assert load(source, **options) == [DATA[500_000:500_009]]
    s3.reset()
    assert load(source, **options) == [DATA[500_000:500_009]]
    assert s3.stats()["bytes"] == 0
    s3.put("a", DATA[::-1])
    assert load(source, **options) == [DATA[::-1][500_000:500_009]]


@pytest.mark.parametrize("store", ["s3", "path"])
def test_a_file_that_changes_under_a_sample_is_an_error_even_if_caught(store, load, s3):
    url, path = s3.put("a", DATA), s3.root / "data" / "a"

    def decode(file):
        head = file.read(5)
        path.write_bytes(DATA[::-1] + b"!")
        try:
            return head + piece((file, 1_000_000, 5))
        except Exception:
            return head

    with pytest.raises(ReadError, match="changed while it was being read"):
        load([File(url if store == "s3" else path, lazy=True)], decode)


def test_a_file_that_changed_after_it_was_listed_is_read_as_it_is_now(load, s3):
    s3.put("a", DATA)
    source = asyncload.files("s3://data/").lazy()
    s3.put("a", b"new")
    assert load(source, lambda file: file.read(), num_workers=0) == [b"new"]


def test_bad_files_are_named_and_may_be_skipped(make, s3):
    files = [File(s3.put(name, data), lazy=True) for name, data in (("a", b"12"), ("b", b""))]
    files += [File("s3://data/none", lazy=True), File("s3://data/a", 1, 5, lazy=True)]
    dataset = make(files, lambda file: int(file.read()), on_error="skip", num_workers=1)
    assert [batch.tolist() for batch in dataset] == [[12]]
    assert [(type(error), error.url) for error in dataset.errors] == [
        (DecodeError, "s3://data/b"),
        (ReadError, "s3://data/none"),
        (ReadError, "s3://data/a"),
    ]


def keeping(item, kept=[]):  # noqa: B006
    kept.append(soundfile.SoundFile(item))
    return kept[0].read(20_000)


@pytest.mark.parametrize(
    "options",
    [
        {"decode": None},
        {"decode": None, "collate_fn": None},
        {"decode": lambda file: file, "transform": lambda file: file.read(1)},
        {"decode": keeping},
    ],
)
def test_use_after_decode_returns_is_a_clear_error(options, load, s3):
    source = [File(s3.put("a.wav", sound("wav")), lazy=True)] * 2
    with pytest.raises(DecodeError, match="a lazy file can be used only until decode returns"):
        load(source, **options)


def test_code_that_retries_or_reads_from_threads_gets_the_bytes(load, s3):
    def stubborn(item):
        while True:
            try:
                if data := piece(item):
                    return data
            except Exception:
                continue

    def threaded(item):
        lock = threading.Lock()

        def read(start):
            with lock:
                return piece((item[0], start, 2))

        with ThreadPoolExecutor(2) as pool:
            return b"".join(pool.map(read, (item[1], item[1] + 2)))

    source = pieces(s3.put("a", DATA), (1_000_000, 4), (2_000_000, 4))
    s3.set(latency_ms=10)
    expected = [DATA[1_000_000:1_000_004], DATA[2_000_000:2_000_004]]
    assert load(source, lambda item: (stubborn(item), threaded(item))) == [(e, e) for e in expected]


def test_a_worker_that_dies_or_an_epoch_that_is_left_loses_nothing(make, s3, tmp_path):
    def decode(item):
        data = piece(item)
        if item[1] == 20 * 30_000 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return data

    ranges = [(30_000 * n, 4) for n in range(64)]
    s3.set(latency_ms=20)
    dataset = make(pieces(s3.put("a", DATA), *ranges), decode, num_workers=1, collate_fn=list)
    next(iter(dataset))
    assert [s for batch in dataset for s in batch] == [DATA[at : at + 4] for at, _ in ranges]
    assert dataset.stats().worker_restarts == 1
