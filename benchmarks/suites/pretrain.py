"""A 4:1 mix of Parquet and compressed JSON Lines, filtered, tokenised and packed as it is read."""

import functools
import itertools
import json
import math
import multiprocessing
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import data, stream_trials
from benchmarks import stream_work as work
from benchmarks.harness import environment, meter
from benchmarks.harness.bench import Bench, Entry
from benchmarks.suites.common import HUGGING_FACE, stream_race, workers

CONTEXT, BATCH, BUFFER = 2048, 16, 1000
SHARDS, DISTINCT = 64, 2
# A source's name, which is also the first word of its documents, and its ending, rows and weight.
SOURCES = {"web": ("parquet", 8000, 0.8), "code": ("jsonl.zst", 2000, 0.2)}
REJECT = "bad"  # the first word of a document that the filter must drop
FIRST_TOKENS = (12384, 8189, 14774)  # of those three words


# The data.


def _documents(source: str, seed: int) -> list[dict]:
    """Of about 800 of the tokenizer's own words and word pieces, drawn by Zipf's law."""
    tokens = sorted(vocabulary := work.tokenizer().get_vocab(), key=vocabulary.get)
    pieces = [t.replace("Ġ", " ") for t in tokens if re.fullmatch("Ġ?[A-Za-z]{2,}|[.,]", t)]
    pieces, odds = np.array(pieces, object), 1 / np.arange(3, len(pieces) + 3)
    random, rows = np.random.default_rng([seed, *source.encode()]), SOURCES[source][1]
    ends = random.lognormal(6.2, 1, rows).astype(int).cumsum()
    texts = np.split(random.choice(pieces, ends[-1], p=odds / odds.sum()), ends[:-1])
    return [
        {
            "text": f"{REJECT if score < work.LOWEST_SCORE else source} {''.join(text)}",
            "score": score,
        }
        for text, score in zip(texts, random.random(rows).tolist(), strict=True)
    ]


def _write(path: Path, documents: list[dict], times: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if path.suffix == ".parquet":
        table = pa.concat_tables([pa.Table.from_pylist(documents)] * times)
        pq.write_table(table, path, row_group_size=1000)
    else:
        with pa.CompressedOutputStream(str(path), "zstd") as file:
            file.write("".join(json.dumps(row) + "\n" for row in documents).encode() * times)


def _names(source: str, shards: int = SHARDS) -> list[str]:
    return [f"{source}/{shard:03d}.{SOURCES[source][0]}" for shard in range(shards)]


def _ensure(bucket: str = "corpus", shards: int = SHARDS, times: int = 1) -> str:
    """A shard holds its documents `times` over."""
    if not work.TOKENIZER.exists():
        script = "import sys, tokenizers\n"
        script += "tokenizers.Tokenizer.from_pretrained('openai-community/gpt2').save(sys.argv[1])"
        with data.whole(work.TOKENIZER) as path:
            environment.run_as_user([sys.executable, "-c", script, path], check=True)
    if not (data.ROOT / bucket).exists():
        with data.whole(data.ROOT / bucket) as folder:
            for source in SOURCES:
                (folder / source).mkdir(parents=True)
                for shard, name in enumerate(names := _names(source, shards)):
                    if shard < DISTINCT:
                        _write(folder / name, _documents(source, shard), times)
                    else:
                        os.link(folder / names[shard % DISTINCT], folder / name)
    return bucket


# The contestants, as `stream_trials` describes them.


def _our_dataset(bucket: str, encode, **options):
    import asyncload

    process = asyncload.pack(encode, CONTEXT)
    streams = [
        asyncload.stream(f"s3://{bucket}/{source}/*.{ending}", process)
        for source, (ending, _, _) in SOURCES.items()
    ]
    mixed = asyncload.mix(streams, [weight for _, _, weight in SOURCES.values()])
    return asyncload.AsyncDataset(mixed, batch_size=BATCH, shuffle=True, seed=0, **options)


def ours():
    from asyncload import AsyncDataset, mix, pack, stream  # noqa: F401

    return lambda state: stream_trials.resumable(_our_dataset("corpus", work.encode), state)


def _pack_columns(columns: dict) -> dict:
    """`datasets` has no packer. Like its guide's, this one drops what is left of each batch."""
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    documents = [np.array(ids) for ids in map(work.encode, rows) if ids]
    tokens = np.concatenate(documents)
    positions = np.concatenate([np.arange(len(ids)) for ids in documents])
    whole = len(tokens) // CONTEXT * CONTEXT
    return {
        "input_ids": tokens[:whole].reshape(-1, CONTEXT),
        "position_ids": positions[:whole].reshape(-1, CONTEXT),
    }


def streaming(workers: int):
    import datasets
    import s3fs  # noqa: F401
    from datasets.data_files import DataFilesDict, DataFilesList
    from torchdata.stateful_dataloader import StatefulDataLoader

    def build(state):
        endpoint = os.environ["AWS_ENDPOINT_URL"]
        load = functools.partial(datasets.load_dataset, split="train", streaming=True)
        where = {"storage_options": {"endpoint_url": endpoint}}
        web = load("parquet", data_files="s3://corpus/web/*.parquet", **where)
        # It passes aiohttp's options to s3fs for a compressed file, and fails. Given a plain list
        # of URLs, it would ask the server about each in turn.
        urls = [f"{endpoint}/corpus/{name}" for name in _names("code")]
        code = load("json", data_files=DataFilesDict(train=DataFilesList(urls, [()] * len(urls))))
        shuffled = [
            rows.shuffle(seed=0, buffer_size=BUFFER, max_buffer_input_shards=1)
            for rows in (web, code)
        ]
        weights = [weight for _, _, weight in SOURCES.values()]
        packed = datasets.interleave_datasets(shuffled, weights, seed=0).map(
            _pack_columns, batched=True, batch_size=250, remove_columns=["text", "score"]
        )
        loader = StatefulDataLoader(packed, BATCH, num_workers=workers)
        return stream_trials.resumable(loader, state)

    return build


def grain(workers: int):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    extra = grain.experimental

    def build(state):
        sources = []
        for source in SOURCES:
            shards = grain.MapDataset.source([f"corpus/{name}" for name in _names(source)])
            opened = shards.shuffle(seed=0).repeat().map(work.open_for_grain)
            rows = extra.InterleaveIterDataset(opened, cycle_length=1, iter_buffer_size=64)
            sources.append(extra.WindowShuffleIterDataset(rows, window_size=BUFFER, seed=0))
        rows = grain.IterDataset.mix(sources, [weight for _, _, weight in SOURCES.values()])
        tokens = rows.map(work.encode_to_row).filter(bool)
        packed = extra.ConcatThenSplitIterDataset(tokens, length_struct={"input_ids": CONTEXT})
        options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=4)
        batches = iter(packed.batch(BATCH).mp_prefetch(options))
        if state:
            batches.set_state(state)
        return batches, batches.get_state

    return build


def zephon(parallelism: int, **options):
    """Its indexes are made beforehand. It downloads whole shards, to a folder that starts empty."""
    from zephon import Pipeline
    from zephon.build_index import build_index
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    for source, (ending, _, _) in SOURCES.items():
        if not (data.ROOT / "corpus" / source / "index.json").exists():
            build_index(ending.partition(".")[0], data.ROOT / "corpus" / source, progress=False)
    os.environ["S3_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"]
    cache = {"enabled": True, "root": tempfile.mkdtemp()}
    others = 1 if options.get("runner") == "process" else None  # each is a process to start

    def build(state):
        order = StaticMixtureWorkSource(
            [Dataset.from_path(source, f"s3://corpus/{source}") for source in SOURCES],
            {source: weight for source, (_, _, weight) in SOURCES.items()},
            shuffle_within_shard=True,
        )
        pipeline = (
            Pipeline(order)
            .prefetch(parallelism=others)
            .fetch(parallelism=others)
            .map_transform(work.encode_to_row, parallelism=parallelism)
            .pack_flat(CONTEXT, algorithm="wrap", parallelism=others)
            .batch(BATCH)
            .options(io_options={"cache": cache}, **options)
        )
        if state:
            pipeline.restore(state)
        return (batch.to_training() for batch in pipeline), pipeline.checkpoint

    return build


# The trials.


def count(batch: dict) -> list:
    """The sequences without their padding, and the documents that begin with each first word."""
    tokens = np.asarray(batch["input_ids"])
    assert tokens.shape == (BATCH, CONTEXT), f"a batch of {tokens.shape}"
    firsts = tokens[:, 1:][tokens[:, :-1] == work.END_OF_TEXT]
    return [np.count_nonzero(tokens) / CONTEXT, *((firsts == n).sum() for n in FIRST_TOKENS)]


def measure(loader: str, warm_up: int, seconds: float, **settings) -> dict:
    with tempfile.NamedTemporaryFile() as tally:
        os.environ[work.TALLY] = tally.name
        figures, (sequences, web, code, rejects), tokenised = stream_trials.window(
            loader, settings, warm_up, seconds, count, lambda: np.fromfile(tally.name, "i4").sum()
        )
    assert not rejects, "documents passed that the filter must drop"
    assert abs(web / (web + code) - SOURCES["web"][2]) < 0.05, f"a mix of {web:.0f}:{code:.0f}"
    # What was tokenised before the window must not count, however much of it was ready.
    rate = min(figures["rate"], tokenised / CONTEXT)
    return figures | {"rate": rate, "delivered": float(sequences * CONTEXT / max(1, tokenised))}


def _encode_rate(seconds: float) -> float:
    import pyarrow.parquet as pq

    documents = pq.read_table(data.ROOT / "corpus" / _names("web")[0]).to_pylist()
    for document in documents[:200]:  # fills the tokenizer's cache of words
        work.encode(document)
    tokens, start = 0, time.perf_counter()
    for document in itertools.cycle(documents):
        tokens += len(work.encode(document) or ())
        if (elapsed := time.perf_counter() - start) > seconds:
            return tokens / CONTEXT / elapsed


def tokenizer_alone(seconds: float) -> dict:
    cores = len(os.sched_getaffinity(0))
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        return {"rate": sum(pool.map(_encode_rate, [seconds] * cores, chunksize=1))}


def peak_memory(bucket: str, steps: int) -> dict:
    """The trainer pauses at the end, so that every run has filled its read-ahead."""
    with (
        _our_dataset(bucket, work.encode_cheaply, num_workers=2, io_processes=1) as dataset,
        meter.sampled(meter.pss_mb, 0.2) as sizes,
    ):
        batches = iter(dataset)
        taken = sum(1 for _ in itertools.islice(batches, steps))
        time.sleep(1)
    return {"pss_mb": max(sizes), "samples": taken * BATCH}


def pretrain(bench: Bench) -> None:
    _ensure()
    env = HUGGING_FACE
    warm_up, seconds = (16, 3) if bench.quick else (64, bench.window or 12)
    zephons = [
        *({"parallelism": count} for count in (4, 2, 8)),
        {"parallelism": 4, "mtp_mode": True},
        {"parallelism": 2, "runner": "process"},
    ]
    peers = {
        "datasets": (streaming, workers(2, 3, 4, 6)),
        "grain": (grain, workers(2, 1, 3, 4)),
        "zephon": (zephon, zephons),
    }
    alone = Entry("tokenizer alone", tokenizer_alone, {"seconds": seconds / 5}, env=env)
    rows = stream_race(
        bench, measure, ours, peers, alone, warm_up=warm_up, seconds=seconds, env=env
    )
    bench.target("Rate / the tokenizer's own", rows.ratio("asyncload", alone.name), ">=", 0.9)


def stream_memory(bench: Bench) -> None:
    steps = 50 if bench.quick else 150
    base = {"bucket": _ensure(), "steps": steps}
    larger = {
        "the shards": {"bucket": _ensure("corpus-many", shards=10 * SHARDS)},
        "the shard size": {"bucket": _ensure("corpus-large", times=10)},
        "the steps": {"steps": 10 * steps},
    }
    first = Entry(f"{SHARDS} shards a source", peak_memory, base)
    others = [Entry(f"ten times {what}", peak_memory, base | new) for what, new in larger.items()]
    rows = bench.compare(first, *others)
    for name in rows:
        if math.isfinite(growth := rows.ratio(name, first.name, "pss_mb")):
            rows[name]["growth"] = growth
    for entry in others:
        bench.target(f"Peak PSS at {entry.name}", rows.figure(entry.name, "growth"), "<=", 1.1)
