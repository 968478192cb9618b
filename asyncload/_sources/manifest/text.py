"""From a file's bytes to UTF-8."""

import codecs
import io

from asyncload._sources.compression import codec_of, inflate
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


def inflated(data: Data) -> Data:
    if not (codec := codec_of(data)):
        return data
    limit = min(MAX_MANIFEST_BYTES, max(_ALWAYS_ALLOWED, MAX_RATIO * len(data)))
    out = io.BytesIO()
    try:
        for piece in inflate(data, codec):
            out.write(piece)
            if out.tell() > limit:
                raise Malformed(f"it inflates to over {limit:,} bytes. Decompress it first")
    except ValueError as error:
        raise Malformed(f"its compressed data is cut short or damaged ({error})") from None
    return out.getvalue()


def as_utf8(data: Data, request: ManifestRequest) -> Data:
    """UTF-8 with no byte order mark, from the encoding that the caller or such a mark states."""
    marked = (name for mark, name in _MARKS if data.startswith(mark))
    encoding = request.encoding or next(marked, "utf-8")
    if encoding != "utf-8" or not data.isascii():
        try:
            data = data.decode(encoding).encode()
        except UnicodeError as error:
            fault = f"cut short, or not in {encoding}"
            if encoding == "utf-8" and not request.encoding:
                fault = "not UTF-8, so the file is not text, or is in another encoding"
            raise Malformed(
                f"line {line_at(data, getattr(error, 'start', 0))} is {fault}. Give the file's "
                "encoding, as in encoding='cp1252' or 'gb18030'"
            ) from None
        data = data.replace(codecs.BOM_UTF8, b"")  # files joined end to end have several
    if (at := data.find(b"\0")) >= 0:
        raise Malformed(
            f"line {line_at(data, at)} holds a zero byte, so this is not text in {encoding}. Save "
            "it as CSV, TSV, JSON Lines or Parquet, or give its encoding, as in "
            "encoding='utf-16-le'"
        )
    return data[:-1] if data.endswith(b"\x1a") else data  # how some Windows tools end a file


def line_at(data: Data, offset: int) -> int:
    return 1 + max(data.count(b"\n", 0, offset), data.count(b"\r", 0, offset))
