"""Speech in tar shards, batched by length, as one rank of 32, beside Lhotse's dynamic bucketing."""

import io
import json
import math
import os
import urllib.request

import numpy as np

from benchmarks import data, stream_trials
from benchmarks import stream_work as work
from benchmarks.harness.bench import Bench, Entry
from benchmarks.suites.common import stream_race

RANK, WORLD_SIZE = 5, 32
SHARDS, DISTINCT, UTTERANCES_EACH = 48 * WORLD_SIZE, 8, 256
RATE, BATCH_SECONDS, BUCKETS = 16_000, 200, 30
FIELDS = {"cuts": "jsonl.gz", "recording": "tar"}


def _name(field: str, shard: int) -> str:
    return f"{field}.{shard:06d}.{FIELDS[field]}"


def _durations() -> np.ndarray:
    return np.random.default_rng(0).lognormal(1.9, 0.6, DISTINCT * UTTERANCES_EACH).clip(1, 30)


def write_shards() -> dict:
    """In Lhotse's Shar format. Its tars, of a FLAC and a JSON an utterance, serve both loaders."""
    import soundfile
    from lhotse import Recording
    from lhotse.shar import SharWriter

    random = np.random.default_rng(1)
    with data.whole(data.ROOT / "speech") as folder:
        folder.mkdir()
        with SharWriter(folder, {"recording": "flac"}, UTTERANCES_EACH) as writer:
            for number, seconds in enumerate(_durations()):
                noise = random.normal(0, 0.003, int(seconds * RATE))  # compresses as speech does
                soundfile.write(wav := io.BytesIO(), noise, RATE, format="WAV")
                writer.write(Recording.from_bytes(wav.getvalue(), f"{number:06d}").to_cut())
        for shard in range(DISTINCT, SHARDS):
            for field in FIELDS:
                os.link(folder / _name(field, shard % DISTINCT), folder / _name(field, shard))
    return {}


def ours():
    from asyncload import AsyncDataset, Buckets, stream

    def build(state):
        dataset = AsyncDataset(
            stream("s3://speech/recording.*.tar"),
            work.decode_speech,
            batch_sampler=Buckets(work.samples_of, max_total=BATCH_SECONDS * RATE),
            collate_fn=work.pad_speech,
            shuffle=True,
            seed=0,
            rank=RANK,
            world_size=WORLD_SIZE,
        )
        return stream_trials.resumable(dataset, state)

    return build


def lhotse(workers: int, buffer_size: int):
    """The buckets' edges are found beforehand, as it advises for a quick start."""
    import boto3
    import smart_open  # noqa: F401
    from lhotse import CutSet
    from lhotse.dataset import DynamicBucketingSampler, IterableDatasetWrapper, make_worker_init_fn
    from torchdata.stateful_dataloader import StatefulDataLoader

    boto3.client("s3")  # forked workers inherit the parsed service model
    local = CutSet.from_files([data.ROOT / "speech" / _name("cuts", n) for n in range(DISTINCT)])
    batching = {"max_duration": BATCH_SECONDS, "rank": 0, "world_size": 1}
    bins = DynamicBucketingSampler(local, num_buckets=BUCKETS, **batching).duration_bins

    class Decoder:
        def __getitem__(self, cuts):
            files = [{"flac": cut.recording.sources[0].source} for cut in cuts]
            return work.pad_speech([*map(work.decode_speech, files)])

    class Batches(IterableDatasetWrapper):
        """Lets the DataLoader reach the state of each worker's sampler."""

        def state_dict(self):
            return self.sampler.state_dict()

        def load_state_dict(self, state):
            self.sampler.load_state_dict(state)

    def build(state):
        urls = {f: [f"s3://speech/{_name(f, n)}" for n in range(SHARDS)] for f in FIELDS}
        cuts = CutSet.from_shar(urls, split_for_dataloading=True, shuffle_shards=True).repeat()
        sampler = DynamicBucketingSampler(
            cuts, duration_bins=bins, buffer_size=buffer_size, shuffle=True, **batching
        )
        loader = StatefulDataLoader(
            Batches(Decoder(), sampler),
            batch_size=None,
            num_workers=workers,
            worker_init_fn=make_worker_init_fn(RANK, WORLD_SIZE),
        )
        return stream_trials.resumable(loader, state)

    return build


def count(batch: dict) -> list:
    audio, lengths = np.asarray(batch["audio"]), np.asarray(batch["lengths"])
    assert audio.shape == (len(lengths), lengths.max()), f"a batch of {audio.shape}"
    # Lhotse lets the last utterance take a batch over the limit.
    assert audio[1:].size <= BATCH_SECONDS * RATE, f"a batch of {audio.size / RATE:.0f} s"
    return [len(lengths), lengths.sum(), audio.size, np.asarray(batch["sizes"]).sum()]


def _served_bytes() -> int:
    with urllib.request.urlopen(f"{os.environ['AWS_ENDPOINT_URL']}/_stats") as reply:
        return json.load(reply)["bytes"]


def measure(loader: str, warm_up: int, seconds: float, **settings) -> dict:
    figures, (_, sound, padded, used), fetched = stream_trials.window(
        loader, settings, warm_up, seconds, count, _served_bytes
    )
    return figures | {"padding": float(1 - sound / padded), "fetched": float(fetched / used)}


def buckets(bench: Bench) -> None:
    if not (data.ROOT / "speech").exists():
        bench.run(Entry("writing the shards", write_shards, peer=True, timeout=600), {})
    warm_up, seconds = (12, 3) if bench.quick else (32, bench.window or 20)
    sweep = [{"workers": count, "buffer_size": 1000} for count in (6, 9, 12, 16)]
    rows = stream_race(
        bench, measure, ours, {"lhotse": (lhotse, sweep)}, warm_up=warm_up, seconds=seconds, env={}
    )
    bench.target("Padding", rows.figure("asyncload", "padding"), "<", 0.1)
    fetched = rows.figure("asyncload", "fetched")  # far below 1, it says the window was too short
    bench.target("Bytes fetched / used", fetched if fetched > 0.9 else math.nan, "<=", 1.3)
