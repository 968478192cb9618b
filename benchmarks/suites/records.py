"""Parquet, compressed text and unindexed tars, beside the loaders that people stream them with.

The others fill a shuffle buffer before their first batch and coast on it at the end. So the clock
runs for one whole epoch, from the moment at which the loader is built.
"""

import functools
import io
import json
import multiprocessing
import os
import tarfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks import data, work
from benchmarks.harness import meter
from benchmarks.harness.bench import Bench, Entry
from benchmarks.suites.common import HUGGING_FACE, scratch, workers

SHARDS, IMAGES_EACH, CLASS_SIZE, DISTINCT = 16, 300, 48, 64
TEXT_SHARDS, DOCUMENTS_EACH, CONTEXT = 32, 300, 2048
IMAGE_BATCH, TEXT_BATCH, BUFFER = 64, 16, 1000
TOKENIZER = data.ROOT.parent / "records-tokenizer.json"


# The data. A class is a run of images, or a shard of text.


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


@functools.cache
def _vocabulary() -> np.ndarray:
    random, letters = np.random.default_rng(0), np.array([*"etaoinshrdlcumwfgypbvk"])
    return np.array(["".join(random.choice(letters, 2 + n % 7)) for n in range(30_000)])


def _documents(shard: int) -> list[dict]:
    """Of about 2 kB, in made-up words whose frequencies follow Zipf's law."""
    ranks = np.random.default_rng(shard).zipf(1.15, (DOCUMENTS_EACH, 370)) % len(_vocabulary())
    return [{"text": " ".join(words), "topic": shard} for words in _vocabulary()[ranks]]


def _write_text(shard: int, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(_documents(shard)), path)
    else:
        with pa.CompressedOutputStream(str(path), "zstd") as file:
            file.write("".join(json.dumps(row) + "\n" for row in _documents(shard)).encode())


def _ensure_text(ending: str) -> list[int]:
    """Returns the number of sequences in each shard."""
    from tokenizers import ByteLevelBPETokenizer

    _ensure(f"text-{ending.partition('.')[0]}", _names(TEXT_SHARDS, ending), _write_text)
    counted = TOKENIZER.with_suffix(".counts")
    if not counted.exists():
        tokenizer = ByteLevelBPETokenizer()
        texts = [row["text"] for shard in range(4) for row in _documents(shard)]
        tokenizer.train_from_iterator(texts, vocab_size=16_000, show_progress=False)
        tokenizer.save(str(TOKENIZER))
        packed = (pack([row["text"] for row in _documents(n)]) for n in range(TEXT_SHARDS))
        counted.write_text(json.dumps([*map(len, packed)]))
    return json.loads(counted.read_text())


# The user's code, which every loader shares.


def decode_row(row: dict) -> tuple:
    return work.pillow((row["image"]["bytes"], row["id"]))


def decode_member(sample: dict) -> tuple:
    return work.pillow((sample["jpg"], int(sample["__key__"])))


def id_of(row: dict) -> int:
    return row["id"]


@functools.cache
def _tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(TOKENIZER))


def pack(texts: list[str]) -> np.ndarray:
    tokens = np.concatenate([[*each.ids, 0] for each in _tokenizer().encode_batch_fast(texts)])
    return tokens[: len(tokens) // CONTEXT * CONTEXT].reshape(-1, CONTEXT)


def read_text(file) -> Iterator[tuple]:
    if file.name.endswith(".parquet"):
        import pyarrow.parquet as pq

        rows = pq.ParquetFile(file).read(use_threads=False).to_pylist()
    else:
        rows = [*map(json.loads, file)]
    return ((tokens, rows[0]["topic"]) for tokens in pack([row["text"] for row in rows]))


def _pack_columns(columns: dict) -> dict:
    packed = pack(list(columns["text"]))
    return {"tokens": packed, "label": [columns["topic"][0]] * len(packed)}


# The contestants. Each imports what it needs, and returns a function that builds it.


def ours(pattern: str, decode: str | None, batch_size: int, read: bool = False, **options):
    from asyncload import AsyncDataset, records

    def build():
        source = records(f"s3://{pattern}", read=read_text if read else None, **options)
        return AsyncDataset(source, globals().get(decode), batch_size=batch_size, shuffle=True)

    return build


def _collate(decode: Callable, rows: list) -> list:
    from torch.utils.data import default_collate

    return default_collate([*map(decode, rows)])


def streaming(pattern: str, workers: int):
    import datasets
    import s3fs  # noqa: F401
    from torch.utils.data import DataLoader

    def build():
        kind = "parquet" if pattern.endswith("parquet") else "json"
        endpoint = os.environ["AWS_ENDPOINT_URL"]
        where = {"data_files": f"s3://{pattern}", "storage_options": {"endpoint_url": endpoint}}
        if kind == "json":  # it passes aiohttp's options to s3fs for a compressed file, and fails
            names = _names(TEXT_SHARDS, "jsonl.zst")
            where = {"data_files": [f"{endpoint}/text-jsonl/{name}" for name in names]}
        rows = datasets.load_dataset(kind, streaming=True, **where)["train"]
        if pattern.startswith("text"):
            each = {"batched": True, "batch_size": DOCUMENTS_EACH}
            rows = rows.map(_pack_columns, remove_columns=["text", "topic"], **each)
            size, decode = TEXT_BATCH, lambda row: (np.asarray(row["tokens"]), row["label"])
        else:
            rows, size, decode = rows.decode(False), IMAGE_BATCH, decode_row
        rows = rows.shuffle(seed=0, buffer_size=BUFFER)
        collate = functools.partial(_collate, decode)
        return DataLoader(rows, size, num_workers=workers, collate_fn=collate)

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
        collate = functools.partial(_collate, decode_row)
        return litdata.StreamingDataLoader(
            rows,
            batch_size=IMAGE_BATCH,
            num_workers=workers,
            collate_fn=collate,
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
        return DataLoader(
            samples.shuffle(BUFFER).map(decode_member), IMAGE_BATCH, num_workers=workers
        )

    return build


# The trials.


def epoch(loader: str, sequences: list[int] | None = None, **settings) -> dict:
    """`sequences` has the count of each shard of text. Without it, the samples are images."""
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
    if sequences:
        assert np.bincount(ids).tolist() == sequences, "sequences were lost or repeated"
    else:
        assert sorted(ids) == list(range(SHARDS * IMAGES_EACH)), "images were lost or repeated"
        images = [work.pillow((photograph(n), n))[0].ravel()[::997] for n in range(DISTINCT)]
        assert (np.concatenate(probes) == np.stack(images)[ids % DISTINCT]).all(), "wrong images"
    size, whole = (1, TEXT_BATCH) if sequences else (CLASS_SIZE, IMAGE_BATCH)

    def classes(batches) -> float:
        return float(np.mean([len({n // size for n in b}) for b in batches if len(b) == whole]))

    shuffled = np.random.default_rng(0).permutation(ids)
    return {
        "rate": len(ids) / seconds,
        "first_batch": first - begun,
        "classes": classes(labels),
        "full_shuffle": classes(np.split(shuffled, range(whole, len(ids), whole))),
    }


def memory(bucket: str, epochs: int) -> dict:
    from asyncload import AsyncDataset, records

    source = records(f"s3://{bucket}/*.parquet", shuffle_bytes="100MB")
    options = {"batch_size": IMAGE_BATCH, "shuffle": True, "prefetch_bytes": "64MB"}
    with (
        AsyncDataset(source, id_of, **options) as dataset,
        meter.sampled(meter.pss_mb, 0.1) as sizes,
    ):
        samples = sum(len(batch) for _ in range(epochs) for batch in dataset)
    return {"pss_mb": max(sizes), "samples": samples}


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
    mine = pattern | {"decode": "decode_row", "batch_size": IMAGE_BATCH}
    _race(
        bench,
        _entry("asyncload", "ours", mine),
        _entry("asyncload, 100 MB window", "ours", mine | {"shuffle_bytes": "100MB"}, once=True),
        _entry("datasets", "streaming", pattern),
        _entry("litdata", "litdata", {"bucket": bucket}),
    )


def text(bench: Bench) -> None:
    os.environ.update(HUGGING_FACE)
    for ending in ("jsonl.zst", "parquet"):
        counts = _ensure_text(ending)
        shared = {"pattern": f"text-{ending.partition('.')[0]}/*.{ending}", "sequences": counts}
        mine = {"decode": None, "batch_size": TEXT_BATCH, "read": True, "counts": counts}
        _race(
            bench,
            _entry(f"asyncload, .{ending}", "ours", shared | mine),
            _entry(f"datasets, .{ending}", "streaming", shared),
        )


def tar_stream(bench: Bench) -> None:
    _ensure(bucket := "images-stream", _names(SHARDS, "tar"), _write_tar)
    mine = {"pattern": f"{bucket}/*.tar", "decode": "decode_member", "batch_size": IMAGE_BATCH}
    _race(
        bench,
        _entry("asyncload", "ours", mine | {"counts": IMAGES_EACH}),
        _entry("asyncload, counting first", "ours", mine, once=True),
        _entry("webdataset", "webdataset", {"bucket": bucket}, sweep=workers(8, 4, SHARDS)),
    )


def records_memory(bench: Bench) -> None:
    os.environ.update(HUGGING_FACE)
    _ensure(few := "images-parquet", _names(SHARDS, "parquet"), _write_parquet)

    def link(shard: int, path: Path) -> None:
        os.link(data.ROOT / few / _names(SHARDS, "parquet")[shard % SHARDS], path)

    _ensure(many := "images-parquet-x10", _names(10 * SHARDS, "parquet"), link)
    table = bench.compare(
        Entry("16 shards", memory, {"bucket": few, "epochs": 10}),
        Entry("160 shards", memory, {"bucket": many, "epochs": 1}),
    )
    bench.target(
        "Peak PSS at ten times the shards",
        table.ratio("160 shards", "16 shards", "pss_mb"),
        "<=",
        1.1,
    )
