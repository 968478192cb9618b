"""Choosing a decoder for each member of an archive's sample, or each cell of a row."""

import contextlib
import functools
import io
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from asyncload._errors import DecodeError
from asyncload._sources.compression import GZIP, inflate
from asyncload._sources.reader import MAX_INFLATED, check_inflated
from asyncload.decoders._array import array
from asyncload.decoders._audio import audio
from asyncload.decoders._checks import cell_bytes, installed, is_cell
from asyncload.decoders._ffmpeg import best_stream, open_container
from asyncload.decoders._image import MASK_ADVICE, image, would_spoil_a_mask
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
# Extensions of sound that count only in a cell. A member of an archive stays bytes.
_CELL_SOUNDS = ("m4a", "m4b", "aac", "mka", "weba", "oga", "wma", "amr", "ac3", "au", "caf", "sph")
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
    rb"(?s)FORM....AIF[FC]": "aiff",
    rb"(?s)....ftyp(?!hei|mif)": "mp4",
    rb"(?s)RIFF....AVI ": "avi",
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

    The last part of the extension gives the kind, and a member that ends in `.gz` is inflated
    first. Members of other extensions, pickles among them, stay bytes.

    - `image`: jpg, jpeg, png, webp, bmp, gif, tif, tiff, ppm, pgm, pbm, jp2, avif
    - `audio`: wav, flac, ogg, opus, mp3, aif, aiff
    - `video`: mp4, m4v, mov, mkv, webm, avi, mpg, mpeg
    - `array`: npy, npz, safetensors, pt, pth
    - `text`, from UTF-8: txt, text, transcript, caption
    - `integer`: cls, cls2, class, count, index, inx, id
    - `json`: json, jsn

    A PNG, TIFF or BMP beside another image may be a mask. It is refused if it has a palette, or if
    it is grey and would be resized or flipped, unless you name a decoder for it.

    In a row from `records`, it decodes the Hugging Face Hub's `{bytes, path}` cells at any depth,
    by their column's feature. It follows the feature's `mode`, `sampling_rate`, `num_channels` and
    `stream_index`, unless the decoder has its own rate or `mono=True`. Images still have three
    channels. A feature with `decode=False` is decoded only if you give a decoder for it. With no
    feature, it goes by the cell's path or else its first bytes, and a recording is audio if it has
    no pictures or its column is named `audio`.

    Args:
        **decoders: Each replaces the decoder of a kind, as in `image=image(224)`, or of one
            extension, as in `png=read_mask`, or of one column, whose cells' bytes it then gets.
    """
    for name, decoder in decoders.items():
        if not callable(decoder):
            raise TypeError(f"{name} must be a function of bytes, got {decoder!r}")
    return _Auto({name.lower(): decoder for name, decoder in decoders.items()})


@dataclass(frozen=True, eq=False)
class _Auto:
    """The function that `auto` returns."""

    chosen: dict[str, Decoder]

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
                decoded[name] = value.read()
        pictures = [name for name, value in decoded.items() if _is_picture(name, value)]
        for name, value in decoded.items():
            try:
                if len(pictures) > 1 and name in pictures:
                    self._check_is_no_mask(name, value)
                if isinstance(value, bytes | io.IOBase):
                    decoded[name] = self._member(name.lower(), value)
                elif isinstance(value, dict | list):
                    decoded[name] = self._cells(str(name).lower(), value)
            except (DecodeError, ValueError, RecursionError) as error:
                member = f"{sample.get('__key__', '')}.{name}"
                what = (
                    f"column {name!r}" if isinstance(value, dict | list) else f"member {member!r}"
                )
                raise DecodeError(f"{what}: {error}") from error
        return decoded

    def _check_is_no_mask(self, name: str, value: Any) -> None:
        """Refuse what may be another picture's mask, unless the user has said how to read it."""
        key = name.lower()
        if key == "image" or key in self.chosen or key.rpartition(".")[2] in self.chosen:
            return
        feature = getattr(value, "feature", {})
        if feature.get("mode") == "RGB" or (
            feature.get("decode") is False and "image" not in self.chosen
        ):
            return
        decoder = self.chosen.get("image") or _default("image")
        if would_spoil_a_mask(decoder, value["bytes"] if is_cell(value) else value):
            raise DecodeError(
                "it has a palette or is grey, and is beside another image, so it may be a mask. "
                f"{MASK_ADVICE}. For a picture, name it: auto(**{{{name!r}: decoders.image()}})"
            )

    def _cells(self, column: str, value: Any) -> Any:
        """Decode the cells in a column's value, at any depth."""
        if is_cell(value):
            return self._cell(column, value)
        if type(value) is dict:
            return {key: self._cells(column, inner) for key, inner in value.items()}
        if type(value) is list:  # its members have one type, and it may be a long one of tokens
            first = next((member for member in value if member is not None), None)
            if isinstance(first, dict | list):
                return [self._cells(column, member) for member in value]
        return value

    def _cell(self, column: str, cell: dict[str, Any]) -> Any:
        feature = getattr(cell, "feature", {})
        kind, by_column = feature.get("_type", "").lower(), column not in _FACTORIES
        by_column &= column in self.chosen
        if feature.get("decode") is False and not by_column and kind not in self.chosen:
            return cell
        if cell["bytes"] is None and not cell["path"]:
            return None
        data, path = cell_bytes(cell), (cell["path"] or "").lower()
        if by_column:
            return self.chosen[column](data)
        extension = path.rpartition(".")[2]
        if extension not in (*_KINDS, *_CELL_SOUNDS, *self.chosen, "gz"):
            path = extension = _extension_by_contents(data)
        if extension == "gz":
            return self._member(path, data)
        kind = kind or _kind_of_cell(column, extension, data)
        for choice in (path, extension, kind):
            if choice in self.chosen:
                return self.chosen[choice](data)
        return _default(kind)(data) if kind else cell["bytes"]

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


def _is_picture(name: Any, value: Any) -> bool:
    if is_cell(value):
        return _KINDS.get(_extension_by_contents(value["bytes"] or b"")) == "image"
    return isinstance(value, bytes) and _KINDS.get(name.rpartition(".")[2].lower()) == "image"


def _extension_by_contents(data: bytes) -> str:
    return next((name for start, name in _STARTS.items() if re.match(start, data)), "")


def _kind_of_cell(column: str, extension: str, data: bytes) -> str | None:
    """Guess the feature that a table does not give. An .mp4 or .webm may be there for its sound."""
    kind = "audio" if extension in _CELL_SOUNDS else _KINDS.get(extension)
    if kind in ("audio", "video") and column in ("audio", "video"):
        return column
    if kind == "video" and installed("av"):
        import av

        with contextlib.suppress(av.FFmpegError), open_container(io.BytesIO(data)) as container:
            return "video" if best_stream(container, "video") else "audio"
    return kind


@functools.cache
def _default(kind: str) -> Decoder:
    """The decoder for a kind, made on first use so that only its libraries are needed."""
    return _FACTORIES[kind]()


def _gunzip(data: bytes) -> bytes:
    pieces, size = [], 0
    try:
        for piece in inflate(data, GZIP):
            pieces.append(piece)
            if (size := size + len(piece)) > MAX_INFLATED:
                break
    except ValueError as error:
        raise DecodeError(f"the gzip data is truncated or malformed: {error}") from error
    check_inflated("the gzip data", size)
    return b"".join(pieces)
