"""Choosing a decoder for each member of an archive's sample, or each cell of a row."""

import functools
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from asyncload._errors import DecodeError, show
from asyncload._sources.reader import MAX_INFLATED, check_inflated
from asyncload.decoders._array import array
from asyncload.decoders._audio import audio
from asyncload.decoders._checks import PictureDecoder
from asyncload.decoders._image import image
from asyncload.decoders._video import video

Decoder = Callable[[bytes], Any]

_EXTENSIONS = {
    "image": "jpg jpeg png webp bmp gif tif tiff ppm pgm pbm jp2 avif",
    "audio": "wav flac ogg opus mp3 aif aiff",
    "video": "mp4 m4v mov mkv webm avi mpg mpeg",
    "array": "npy npz safetensors pt pth",
    "text": "txt text transcript caption",
    "integer": "cls cls2 class count index inx id",
    "json": "json jsn",
}
_KINDS = {extension: kind for kind, names in _EXTENSIONS.items() for extension in names.split()}
# `datasets` writes no path for what it has encoded itself.
_STARTS = {
    rb"\xff\xd8\xff": "jpg",
    rb"\x89PNG": "png",
    rb"GIF8": "gif",
    rb"BM": "bmp",
    rb"II\*\0|MM\0\*": "tif",
    rb"(?s)RIFF....WEBP": "webp",
    rb"(?s)....ftypavi[fs]": "avif",
    rb"(?s)RIFF....WAVE": "wav",
    rb"fLaC": "flac",
    rb"OggS": "ogg",
    rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]": "mp3",
    rb"(?s)....ftyp(?!M4A|hei|mif)": "mp4",
    rb"\x1a\x45\xdf\xa3": "mkv",
}
_FACTORIES: dict[str, Callable[[], Decoder]] = {
    "image": image,
    "audio": audio,
    "video": video,
    "array": array,
    "text": lambda: lambda data: data.decode("utf-8-sig"),
    "integer": lambda: int,
    "json": lambda: json.loads,
}


def auto(**decoders: Decoder) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Make a function that decodes each member of a sample from `archives` by its extension.

    Members of unknown extensions, pickles among them, stay bytes. In a row from `records`, it
    decodes the Hugging Face Hub's `{bytes, path}` cells, by their path or else their first bytes.

    Args:
        decoders: Each replaces the decoder of a kind, as in `image=image(224)`, or of one
            extension, as in `png=read_mask`, or of one column's cells.
    """
    for name, decoder in decoders.items():
        if not callable(decoder):
            raise TypeError(f"{name} must be a function of bytes, got {decoder!r}")
    return _Auto({name.lower(): decoder for name, decoder in decoders.items()})


@dataclass(frozen=True, eq=False)
class _Auto(PictureDecoder):
    """The function that `auto` returns."""

    chosen: dict[str, Decoder]

    def gives_numpy(self) -> bool:
        return not any(_KINDS.get(name, name) in ("image", "video") for name in self.chosen)

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(sample, Mapping):
            raise TypeError(
                "decoders.auto() decodes a dict of extensions and bytes, as archives() and "
                f"records() give, but got {type(sample).__name__}. For single files use "
                "image(), audio() or the like."
            )
        decoded = dict(sample)
        for name, value in sample.items():
            if isinstance(value, io.IOBase) and not _is_recording(name):  # a lazy file
                value = value.read()
            try:
                if isinstance(value, bytes | io.IOBase):
                    decoded[name] = self._member(name.lower(), value)
                elif _is_cell(value):
                    decoded[name] = self._cell(name.lower(), value)
                elif isinstance(value, list) and any(map(_is_cell, value[:1] + value[-1:])):
                    decoded[name] = [cell and self._cell(name.lower(), cell) for cell in value]
            except (DecodeError, ValueError, RecursionError) as error:
                member = f"{sample.get('__key__', '')}.{name}"
                what = (
                    f"column {name!r}" if isinstance(value, dict | list) else f"member {member!r}"
                )
                raise DecodeError(f"{what}: {error}") from error
        return decoded

    def _cell(self, column: str, cell: dict[str, Any]) -> Any:
        data, path = cell["bytes"], (cell["path"] or "").lower()
        if data is None and path:
            raise DecodeError(
                f"it holds only the path {show(cell['path'])!r}. To read the files that a table "
                "names, use asyncload.manifest()"
            )
        if data is None:
            return None
        if column in self.chosen and column not in _FACTORIES:
            return self.chosen[column](data)
        extension = path.rpartition(".")[2]
        if extension not in _KINDS and extension not in (*self.chosen, "gz"):
            path = next((name for start, name in _STARTS.items() if re.match(start, data)), "")
        return self._member(path, data)

    def _member(self, name: str, data: Any) -> Any:
        stem, _, extension = name.rpartition(".")
        kind = _KINDS.get(extension)
        for choice in (name, extension, kind):
            if choice in self.chosen:
                return self.chosen[choice](data)
        if extension == "gz":
            return self._member(stem, _gunzip(data))
        return data if kind is None else _default(kind)(data)


def _is_recording(name: str) -> bool:
    return _KINDS.get(name.rpartition(".")[2].lower()) in ("audio", "video")


def _is_cell(value: Any) -> bool:
    return type(value) is dict and value.keys() == {"bytes", "path"}


@functools.cache
def _default(kind: str) -> Decoder:
    """The decoder for a kind, made on first use so that only its libraries are needed."""
    return _FACTORIES[kind]()


def _gunzip(data: bytes) -> bytes:
    pieces, size = [], 0
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
            while size <= MAX_INFLATED and (piece := stream.read(1 << 20)):
                pieces.append(piece)
                size += len(piece)
    except (OSError, EOFError, zlib.error) as error:
        raise DecodeError(f"the gzip data is truncated or malformed: {error}") from error
    check_inflated("the gzip data", size)
    return b"".join(pieces)
