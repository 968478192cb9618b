"""JSON Lines. A plain shard is cut into blocks at line ends."""

import io
import itertools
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
    pieces,
    too_large,
)
from asyncload._sources.records.index import BlockEntry, Extent, ShardIndex

_BLANK = b" \t\r\n\xef\xbb\xbf"  # the last three are UTF-8's byte order mark
_DOCUMENT = "it is one JSON document, and not a value on each line. Pass read=json.load for a list"
_LIST_OF_OBJECTS = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[\s*\{[^\n]*(\n\s*(\S)?)?")
_NOT_LINES = {
    rb"\x1f\x8b|\x28\xb5\x2f\xfd": "it is compressed. End its name with .gz or .zst to say so",
    rb"\xff\xfe|\xfe\xff": "it is in UTF-16. Save it as UTF-8",
    rb"(\xef\xbb\xbf)?\s*[\[{]\s*\n": _DOCUMENT,
    rb"[^\r\n]*\r[^\r\n]": "its lines end in carriage returns alone. Save it with line feeds",
}


class JsonLines(ShardFormat):
    """A record is a parsed line. Blank lines are passed over."""

    counts_in_memory = False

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
                    if not start:
                        _check_first_line(text, reader.info.url, is_all=last)
                    blocks.append(BlockEntry(_count(text), lines, [Extent(start, end)]))
                    start, lines = start + end, lines + text.count(b"\n")
                    del pending[:end]
        finally:
            await scan.close()
        return ShardIndex(blocks)

    def count(self, block: StoredBlock) -> int:
        return sum(map(_count, _texts(block)))

    def unpack(self, block: StoredBlock) -> Iterator[Any]:
        lines = itertools.chain.from_iterable(map(io.BytesIO, _texts(block)))
        for number, line in enumerate(lines, block.entry.before + 1):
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


def _texts(block: StoredBlock) -> Iterator[bytes]:
    """A block's text in runs of whole lines, so that it is never all inflated at once."""
    pending, is_first = bytearray(), block.is_whole
    if not (is_first or endings_of(block.url).codec):
        yield block.data
        return
    for piece in itertools.chain(pieces(block, lines=True), [None]):
        pending += piece or b""
        cut = pending.rfind(b"\n", len(pending) - len(piece or b"")) + 1
        if end := len(pending) if piece is None else cut:
            text = bytes(memoryview(pending)[:end])
            del pending[:end]
            if is_first:
                _check_start(text[:4096])
                _check_first_line(text, block.url, is_all=not pending)
            is_first = False
            yield text


def _check_first_line(text: bytes, url: str, *, is_all: bool) -> None:
    """Tell a list of records from lines that are each a list, as a chat's messages are."""
    if found := _LIST_OF_OBJECTS.match(text):
        ended, followed = found[1], found[2] or not is_all
        closed = text[: found.start(1) if ended else None].rstrip().endswith(b"]")
        if not (closed and ended and (followed or endings_of(url).kind != "json")):
            raise DecodeError(_DOCUMENT)


def _check_start(lead: bytes) -> None:
    """Refuse a file of which every line would be bad."""
    for pattern, reason in _NOT_LINES.items():
        if re.match(pattern, lead):
            raise DecodeError(reason)


def _count(text: bytes) -> int:
    return sum(1 for line in io.BytesIO(text) if line.strip(_BLANK))
