"""The user's side of the `pretrain` and `buckets` workloads. This module imports no torch."""

import functools
import io
import json
import os

import numpy as np

from benchmarks import data

TOKENIZER = data.ROOT.parent / "gpt2-tokenizer.json"
END_OF_TEXT, LOWEST_SCORE = 50256, 0.2
TALLY = "BENCHMARK_TALLY"  # a variable: the file to which `encode` adds each document's length


@functools.cache
def tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(TOKENIZER))


@functools.cache
def _tally() -> int:
    return os.open(os.environ.get(TALLY, os.devnull), os.O_WRONLY | os.O_APPEND)


def encode(record: dict) -> list[int] | None:
    if record["score"] < LOWEST_SCORE:
        return None
    # Unlike `encode`, this call computes no offsets, and lets other threads run.
    ids = [*tokenizer().encode_batch_fast([record["text"]])[0].ids, END_OF_TEXT]
    os.write(_tally(), np.int32(len(ids)).tobytes())
    return ids


def encode_to_row(record: dict) -> dict | None:
    """`encode`, in the form that Grain's and Zephon's packers take."""
    ids = encode(record)
    return ids and {"input_ids": np.array(ids, np.int32)}


def encode_cheaply(record: dict) -> np.ndarray:
    """About as many tokens as the tokenizer gives, in no time."""
    return np.frombuffer(record["text"].encode(), np.uint8)[::4]


@functools.cache
def _arrow_s3():
    from pyarrow.fs import S3FileSystem

    return S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], region="us-east-1")


def open_for_grain(path: str):
    """Grain reads Parquet itself. For JSON Lines it has no reader, so a shard becomes a list."""
    import grain

    if path.endswith(".parquet"):
        return grain.experimental.ParquetIterDataset(path, filesystem=_arrow_s3(), pre_buffer=True)
    lines = _arrow_s3().open_input_stream(path, buffer_size=1 << 24).read().splitlines()
    return grain.MapDataset.source(lines).map(json.loads).to_iter_dataset(grain.ReadOptions(0, 0))


def samples_of(utterance: dict) -> int:
    return json.loads(utterance["json"])["num_samples"]


def decode_speech(utterance: dict) -> tuple:
    """The samples, and the size of the file that they came from."""
    import soundfile

    flac = utterance["flac"]
    return soundfile.read(io.BytesIO(flac), dtype="float32")[0], len(flac)


def pad_speech(decoded: list[tuple]) -> dict:
    waves, sizes = zip(*decoded, strict=True)
    lengths = np.array([*map(len, waves)])
    audio = np.zeros((len(waves), lengths.max()), np.float32)
    for row, wave in zip(audio, waves, strict=True):
        row[: len(wave)] = wave
    return {"audio": audio, "lengths": lengths, "sizes": np.array(sizes)}
