"""Parquet and unindexed tars, beside the loaders that people stream them with.

The others fill a shuffle buffer before their first batch and coast on it at the end. So the clock
runs for one whole epoch, from the moment at which the loader is built.
"""

import functools
import io
import multiprocessing
import os
import tarfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import data, work
from benchmarks.harness.bench import Bench, Entry
from benchmarks.suites.common import HUGGING_FACE, scratch, workers

SHARDS, IMAGES_EACH, CLASS_SIZE, DISTINCT = 16, 300, 48, 64
BATCH, BUFFER = 64, 1000


# The data. A class is a run of images.


def _ensure(bucket: str, names: list[str], write: Callable[[int, Path], None]) -> None:
    if not (data.ROOT / bucket).exists():
        with data.whole(data.ROOT / bucket) as folder:
            folder.mkdir()
            for shard, name in enumerate(names):
                write(shard, folder / name)


def _names(count: int, ending: str) -> list[str]:
    return [f"{shard:03d}.{ending}" for shard in range(count)]


@functools.cache
def photograph(number: int) -> bytes:
    return data.ensure("images").path(number).read_bytes()


def _ids(shard: int) -> range:
    return range(shard * IMAGES_EACH, (shard + 1) * IMAGES_EACH)


def _write_parquet(shard: int, path: Path) -> None:
    import datasets

    # Bytes after a JPEG's end are ignored, and keep Parquet from storing a repeated one only once.
    cells = [
        {"bytes": photograph(n % DISTINCT) + b"%d" % n, "path": f"{n}.jpg"} for n in _ids(shard)
    ]
    features = datasets.Features(image=datasets.Image(), id=datasets.Value("int64"))
    made = datasets.Dataset.from_dict({"image": cells, "id": _ids(shard)}, features)
    made.to_parquet(path, batch_size=100)


def _write_tar(shard: int, path: Path) -> None:
    with tarfile.open(path, "w") as tar:
        for number in _ids(shard):
            member = tarfile.TarInfo(f"{number:06d}.jpg")
            member.size = len(body := photograph(number % DISTINCT))
            tar.addfile(member, io.BytesIO(body))


# The user's code, which every loader shares.


def decode_row(row: dict) -> tuple:
    return work.pillow((row["image"]["bytes"], row["id"]))


def decode_member(sample: dict) -> tuple:
    return work.pillow((sample["jpg"], int(sample["__key__"])))


# The contestants. Each imports what it needs, and returns a function that builds it.


def ours(pattern: str, decode: str, **options):
    from asyncload import AsyncDataset, records

    def build():
        source = records(f"s3://{pattern}", **options)
        return AsyncDataset(source, globals()[decode], batch_size=BATCH, shuffle=True)

    return build


def _collate(rows: list) -> list:
    from torch.utils.data import default_collate

    return default_collate([*map(decode_row, rows)])


def streaming(pattern: str, workers: int):
    import datasets
    import s3fs  # noqa: F401
    from torch.utils.data import DataLoader

    def build():
        endpoint = os.environ["AWS_ENDPOINT_URL"]
        where = {"data_files": f"s3://{pattern}", "storage_options": {"endpoint_url": endpoint}}
        rows = datasets.load_dataset("parquet", streaming=True, **where)["train"]
        rows = rows.decode(False).shuffle(seed=0, buffer_size=BUFFER)
        return DataLoader(rows, BATCH, num_workers=workers, collate_fn=_collate)

    return build


def _allow_http(worker: int = 0) -> None:
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # LitData has no option for this


def litdata(bucket: str, cache: str, workers: int):
    """Its index is made beforehand. It downloads whole shards, to a folder that starts empty."""
    import litdata
    from litdata.streaming.item_loader import ParquetLoader

    _allow_http()
    if not (data.ROOT / bucket / "index.json").exists():
        litdata.index_parquet_dataset(str(data.ROOT / bucket))

    def build():
        rows = litdata.StreamingDataset(
            f"s3://{bucket}", cache, item_loader=ParquetLoader(), shuffle=True
        )
        return litdata.StreamingDataLoader(
            rows,
            batch_size=BATCH,
            num_workers=workers,
            collate_fn=_collate,
            multiprocessing_context="forkserver",
            worker_init_fn=_allow_http,
        )

    # It refuses to fork, so its workers' imports are made here, before the clock starts.
    multiprocessing.set_forkserver_preload(["litdata", __name__])
    (started := multiprocessing.get_context("forkserver").Process()).start()
    started.join()

    return build


def webdataset(bucket: str, workers: int):
    import webdataset
    from torch.utils.data import DataLoader

    urls = [f"{os.environ['AWS_ENDPOINT_URL']}/{bucket}/{name}" for name in _names(SHARDS, "tar")]

    def build():
        samples = webdataset.WebDataset(urls, shardshuffle=len(urls), detshuffle=True, seed=0)
        return DataLoader(samples.shuffle(BUFFER).map(decode_member), BATCH, num_workers=workers)

    return build


# The trials.


def epoch(loader: str, **settings) -> dict:
    with scratch() as cache:
        build = globals()[loader](**settings, **{"cache": cache} if loader == "litdata" else {})
        probes, labels, begun = [], [], time.perf_counter()
        for arrays, ids in build():
            if not labels:
                first = time.perf_counter()
            probes.append(arrays.flatten(1)[:, ::997].numpy().copy())
            labels.append(ids.tolist())
            seconds = time.perf_counter() - begun  # so as to leave out the loader's shutdown
    ids = np.concatenate(labels)
    assert sorted(ids) == list(range(SHARDS * IMAGES_EACH)), "images were lost or repeated"
    images = [work.pillow((photograph(n), n))[0].ravel()[::997] for n in range(DISTINCT)]
    assert (np.concatenate(probes) == np.stack(images)[ids % DISTINCT]).all(), "wrong images"

    def classes(batches) -> float:
        whole = (batch for batch in batches if len(batch) == BATCH)
        return float(np.mean([len({n // CLASS_SIZE for n in batch}) for batch in whole]))

    shuffled = np.random.default_rng(0).permutation(ids)
    return {
        "rate": len(ids) / seconds,
        "first_batch": first - begun,
        "classes": classes(labels),
        "full_shuffle": classes(np.split(shuffled, range(BATCH, len(ids), BATCH))),
    }


def _entry(name: str, loader: str, arguments: dict, **entry) -> Entry:
    if loader != "ours":
        entry |= {"peer": True, "sweep": entry.get("sweep", workers(2, 1, 4, 8))}
    return Entry(name, epoch, {"loader": loader, **arguments}, env=HUGGING_FACE, **entry)


def _race(bench: Bench, *entries: Entry) -> None:
    """The first entry is ours."""
    table = bench.compare(*entries, turns=5)
    mine, best = entries[0].name, max((e.name for e in entries if e.peer), key=table.figure)
    bench.target(f"{mine} / {best}", table.ratio(mine, best), ">=", 1)
    bench.target(f"{mine} / {best}, the goal", table.ratio(mine, best), ">=", 2)
    note = f"A full shuffle gives {table.figure(mine, 'full_shuffle'):.1f} classes a batch."
    bench.notes[:] = [note]


def parquet_images(bench: Bench) -> None:
    os.environ.update(HUGGING_FACE)
    _ensure(bucket := "images-parquet", _names(SHARDS, "parquet"), _write_parquet)
    pattern = {"pattern": f"{bucket}/*.parquet"}
    mine = pattern | {"decode": "decode_row"}
    _race(
        bench,
        _entry("asyncload", "ours", mine),
        _entry("asyncload, 100 MB window", "ours", mine | {"shuffle_bytes": "100MB"}, once=True),
        _entry("datasets", "streaming", pattern),
        _entry("litdata", "litdata", {"bucket": bucket}),
    )


def tar_stream(bench: Bench) -> None:
    _ensure(bucket := "images-stream", _names(SHARDS, "tar"), _write_tar)
    mine = {"pattern": f"{bucket}/*.tar", "decode": "decode_member"}
    _race(
        bench,
        _entry("asyncload", "ours", mine | {"counts": IMAGES_EACH}),
        _entry("asyncload, counting first", "ours", mine, once=True),
        _entry("webdataset", "webdataset", {"bucket": bucket}, sweep=workers(8, 4, SHARDS)),
    )
