"""From a file's bytes to UTF-8."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib

from asyncload._sources.manifest.sheet import Data, Malformed, ManifestRequest

# Lists of numbered names shrink about 10 times under gzip, and a few hundred times under xz.
MAX_MANIFEST_BYTES = 32 << 30
MAX_RATIO = 500
_ALWAYS_ALLOWED = 256 << 20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TWO_BYTE_UTF8 = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|\xe2\x80[\x80-\xbf]")


def inflated(data: Data) -> Data:
    stream: io.BufferedIOBase
    if data.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=io.BytesIO(data))
    elif data.startswith(b"\xfd7zXZ\0"):
        stream = lzma.LZMAFile(io.BytesIO(data))  # noqa: SIM115
    elif re.match(rb"BZh[1-9]1AY&SY", data):
        stream = bz2.BZ2File(io.BytesIO(data))
    else:
        return data
    limit = min(MAX_MANIFEST_BYTES, max(_ALWAYS_ALLOWED, MAX_RATIO * len(data)))
    out = io.BytesIO()
    try:
        with stream:
            while block := stream.read(1 << 22):
                out.write(block)
                if out.tell() > limit:
                    raise Malformed(f"it inflates to over {limit:,} bytes. Decompress it first")
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        raise Malformed(f"its compressed data is cut short or damaged ({error})") from None
    return out.getvalue()


def as_utf8(data: Data, request: ManifestRequest) -> Data:
    """UTF-8 with no byte order mark, from the stated encoding, or Unicode, or Windows-1252."""
    if encoding := request.encoding or _wide_encoding(data):
        try:
            data = data.decode(encoding).encode()
        except UnicodeError as error:
            raise Malformed(
                f"it is cut short, or not in {encoding} ({error}). Give its encoding as encoding="
            ) from None
    if (at := data.find(b"\0")) >= 0:
        raise Malformed(
            f"line {line_at(data, at)} holds a zero byte, so this is not text. "
            "Save it as CSV, TSV, JSON Lines or Parquet"
        )
    if data.endswith(b"\x1a"):  # how some Windows tools end a file
        data = data[:-1]
    if data.isascii():
        return data
    try:
        data.decode()
    except UnicodeDecodeError as error:
        data = _from_windows(data, error.start)
        request.warn(
            "it is not UTF-8, and is read as Windows-1252, which garbles text in any other "
            "encoding. Say which it is, as in encoding='cp1252', 'cp1251' or 'gb18030'."
        )
        return data
    return data.replace(codecs.BOM_UTF8, b"")  # files joined end to end have several


def _wide_encoding(data: Data) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    head = data[:200]
    for zeros, others, order in (head[1::2], head[::2], "le"), (head[::2], head[1::2], "be"):
        if zeros.count(0) > len(zeros) / 2 and 0 not in others:
            return f"utf-16-{order}"
    return None


def _from_windows(data: Data, fault: int) -> Data:
    if not data.startswith(codecs.BOM_UTF8) and not _TWO_BYTE_UTF8.search(data):
        try:
            return data.decode("cp1252").encode()
        except UnicodeDecodeError as error:
            fault = error.start
    raise Malformed(
        f"line {line_at(data, fault)} is not UTF-8, and the file is not all Windows-1252 either. "
        "Save it as UTF-8, or give its encoding, as in encoding='gb18030'"
    )


def line_at(data: Data, offset: int) -> int:
    return 1 + max(data.count(b"\n", 0, offset), data.count(b"\r", 0, offset))
