"""Shards for the tests, and user code. Workers import this, so it leaves torch alone."""

import bz2
import gzip
import io
import json
import lzma
import random
import sys
import tarfile

import numpy as np

from asyncload._sources.records.index import BlockEntry, BlockIndex, Extent, ShardIndex
from asyncload._sources.records.table import RecordTable
from asyncload._sources.source import source_of
from asyncload._storage.base import Info

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CODECS = {"gz": gzip.compress, "zst": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}


def imagined(counts, window, record_size=10, name="shard"):
    """A source of one shard with blocks of these counts, which exists nowhere."""
    starts = np.cumsum([0, *counts]).tolist()
    blocks = [
        BlockEntry(count, start, [Extent(start * record_size, count * record_size)])
        for count, start in zip(counts, starts, strict=False)
    ]
    info = Info(f"/{name}.jsonl", starts[-1] * record_size, None)
    table = RecordTable(BlockIndex.of([info], [ShardIndex(blocks)], window), "jsonl", None)
    return source_of(table, None)


def lines_of(numbers, size=0):
    rows = ({"id": n, "text": random.Random(n).randbytes(size // 2).hex()} for n in numbers)
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def tar_of(members):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return out.getvalue()


def parquet_of(numbers, size=0, rows=10):
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {
        "id": pa.array(numbers, pa.int64()),
        "unwanted": [random.Random(-n).randbytes(size) for n in numbers],
        "data": [random.Random(n).randbytes(size) for n in numbers],
    }
    pq.write_table(pa.table(columns), out := io.BytesIO(), row_group_size=rows)
    return out.getvalue()


def arrow_of(numbers, size=0):
    import pyarrow as pa

    table = pa.table({"id": pa.array(numbers, pa.int64()), "data": [b"x" * size for _ in numbers]})
    with pa.ipc.new_stream(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 10)
    return out.getvalue()


def shard_of(ending, numbers, size=0):
    kind, _, codec = ending.partition(".")
    if kind == "tar":
        parts = [[(f"{n}.id", b"%d" % n), (f"{n}.bin", bytes(size))] for n in numbers]
        data = tar_of([member for sample in parts for member in sample])
    else:
        data = {"jsonl": lines_of, "parquet": parquet_of, "arrow": arrow_of}[kind](numbers, size)
    return CODECS[codec](data) if codec else data


def write_shards(folder, ending, counts, size=0):
    """Records are numbered from 0, through all the shards."""
    folder.mkdir(parents=True, exist_ok=True)
    starts = np.cumsum([0, *counts]).tolist()
    for number, count in enumerate(counts):
        numbers = range(starts[number], starts[number] + count)
        (folder / f"{number:03}.{ending}").write_bytes(shard_of(ending, numbers, size))
    return str(folder)


def id_of(record):
    return int(record["id"])


def id_and_draw(record):
    return id_of(record), random.random()


def flat(batches):
    return [number for batch in batches for number in batch.tolist()]
