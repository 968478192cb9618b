"""JSON Lines. A plain shard is cut into blocks at line ends."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from asyncload._errors import DecodeError
from asyncload._sources.reader import RemoteReader, ScanReader
from asyncload._sources.records import index
from asyncload._sources.records.formats import (
    BadRecord,
    ShardFormat,
    StoredBlock,
    endings_of,
    inflated,
    too_large,
)
from asyncload._sources.records.index import BlockEntry, Extent, ShardIndex

_BLANK = b" \t\r\n\xef\xbb\xbf"  # the last three are UTF-8's byte order mark
_NOT_LINES = {
    rb"\x1f\x8b|\x28\xb5\x2f\xfd": "it is compressed. End its name with .gz or .zst to say so",
    rb"\xff\xfe|\xfe\xff": "it is in UTF-16. Save it as UTF-8",
    rb"(\xef\xbb\xbf)?\s*([\[{]\s*\n|\[\s*\{)": (
        "it is one JSON document, and not a value on each line. Pass read=json.load for a list"
    ),
    rb"[^\r\n]*\r[^\r\n]": "its lines end in carriage returns alone. Save it with line feeds",
}


class JsonLines(ShardFormat):
    """A record is a parsed line. Blank lines are passed over."""

    async def scan(self, reader: RemoteReader, block_size: int) -> ShardIndex | None:
        if endings_of(reader.info.url).codec:
            return None
        blocks, pending, start, lines = [], bytearray(), 0, 0
        scan = ScanReader(reader, reader.size)
        try:
            for at in range(0, reader.size, block_size):
                pending += await scan.read(at, min(block_size, reader.size - at))
                if not at:
                    _check_start(bytes(pending[:4096]))
                if len(pending) > index.MAX_BLOCK:
                    raise too_large(f"with line {lines + 1:,}")
                last = at + block_size >= reader.size
                if end := len(pending) if last else pending.rfind(b"\n", at - start) + 1:
                    text = bytes(pending[:end])
                    blocks.append(BlockEntry(_count(text), lines, [Extent(start, end)]))
                    start, lines = start + end, lines + text.count(b"\n")
                    del pending[:end]
        finally:
            await scan.close()
        return ShardIndex(blocks)

    def count(self, block: StoredBlock) -> int:
        return _count(_text(block))

    def unpack(self, block: StoredBlock) -> Iterator[Any]:
        for number, line in enumerate(io.BytesIO(_text(block)), block.entry.before + 1):
            if line.strip(_BLANK):
                try:
                    record = json.loads(line.decode("utf-8-sig").rstrip("\r\n"))
                except (ValueError, RecursionError) as error:
                    fault = str(error).replace("line 1 column", "column")
                    yield BadRecord(f"line {number:,} is not JSON in UTF-8: {fault}")
                else:
                    yield self._chosen(record, f"line {number:,}")

    def where(self, entry: BlockEntry) -> str:
        return f"the {entry.records:,} records from line {entry.before + 1:,} on"


def _text(block: StoredBlock) -> bytes:
    text = inflated(block, lines=True)
    if block.is_whole:
        _check_start(text[:4096])
    return text


def _check_start(lead: bytes) -> None:
    """Refuse a file of which every line would be bad."""
    for pattern, reason in _NOT_LINES.items():
        if re.match(pattern, lead):
            raise DecodeError(reason)


def _count(text: bytes) -> int:
    return sum(1 for line in io.BytesIO(text) if line.strip(_BLANK))
