"""Libraries that open files in C, adapted at their Python entry points.

A remote file's name is swapped for that of a local copy, which the library may keep open after the
copy is removed. A large URL is given as a seekable file where the library takes one, and a large
file on a mount is left to the OS.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from asyncload._errors import redact, show
from asyncload._storage.base import as_folder
from asyncload._wrap import spool
from asyncload._wrap.access import StopSample, StorageAccess
from asyncload._wrap.files import leaf
from asyncload._wrap.hooks import HOOKS
from asyncload._wrap.routes import is_path, is_scheme

# A lone copy is wrong for a file that is read with others. These only name others, or are half of a
# pair.
INDEXES = (".m3u8", ".mpd", ".ffconcat", ".vrt", ".mhd", ".nhdr", ".hdr", ".img", ".img.gz")

_WHOLE_RASTERS = (".tif", ".tiff", ".jp2", ".png", ".jpg", ".jpeg")
_SIDECARS = (
    *(".aux.xml", ".aux", ".msk", ".ovr", ".tfw", ".tifw", ".tiffw", ".j2w", ".pgw", ".jgw"),
    *(".wld", ".prj", ".tab", ".rpb", ".imd", ".xml", "_rpc.txt"),
)
_HDF5_NAMES = (b".h5\0", b".hdf\0", b".hdf5\0", b".he5\0", b".nxs\0")
_MAX_FOLDERS = 10_000

_listed: dict[str, set[str]] = {}  # each folder's sidecars, in lower case


def hdf5_has_companions(access: StorageAccess, url: str, data: bytes | None) -> bool:
    """External links and virtual datasets keep their files' names as plain text."""
    return data is not None and any(name in data for name in _HDF5_NAMES)


def raster_has_companions(access: StorageAccess, url: str, data: bytes | None) -> bool:
    """GDAL looks beside a file for its mask and its place on the globe, and never misses them."""
    folder, _, name = redact(url).rpartition("/")
    if not name.lower().endswith(_WHOLE_RASTERS):
        return True
    found, stems = _sidecars(access, folder), (name.lower(), os.path.splitext(name.lower())[0])
    return any(stem + end in found for stem in stems for end in _SIDECARS)


def _sidecars(access: StorageAccess, folder: str) -> set[str]:
    if folder not in _listed:
        try:
            infos = [] if folder.startswith("http") else access.list(as_folder(folder))
        except OSError:
            infos = []
        if len(_listed) >= _MAX_FOLDERS:
            _listed.clear()
        _listed[folder] = {n.lower() for n in map(leaf, infos) if n.lower().endswith(_SIDECARS)}
    return _listed[folder]


_ARCHIVE_SCHEMES = ("zip", "tar", "gzip")  # GDAL's own


class EntryPoint(NamedTuple):
    """A function, class or method with an argument that names a file."""

    name: str  # within its module
    argument: str
    mode: bool = False  # the next argument is a mode, as for `open`
    only_s3: bool = False  # it does well enough with paths, and other URLs may need its own token
    writes: bool = False
    second: bool = False  # the name follows what is to be written
    takes_file: bool = False  # it accepts a file object in place of the name
    takes_opener: bool = False  # it accepts a function like `open`, as `opener`
    opens_urls: bool = False  # by itself, and perhaps with credentials that we lack
    has_companions: Callable[[StorageAccess, str, bytes | None], bool] | None = None


# By the module that defines them, so that each later import of them gets the adapter. Writers are
# here because the cache must not answer for a file that the dataset has since written.
ENTRY_POINTS: dict[str, list[EntryPoint]] = {
    "av": [EntryPoint("open", "file", mode=True, takes_file=True, opens_urls=True)],
    "cv2": [
        EntryPoint("imread", "filename"),
        EntryPoint("imreadmulti", "filename"),
        EntryPoint("imcount", "filename"),
        EntryPoint("haveImageReader", "filename"),
        EntryPoint("VideoCapture", "filename", opens_urls=True),
        EntryPoint("imwrite", "filename", writes=True),
        EntryPoint("VideoWriter", "filename", writes=True),
    ],
    # It is not written in C, but would hand a URL to fsspec.
    "datasets.utils.file_utils": [
        EntryPoint("xopen", "file", mode=True, opens_urls=True, only_s3=True)
    ],
    "decord.video_reader": [EntryPoint("VideoReader.__init__", "uri")],
    "h5py._hl.files": [
        EntryPoint(
            "File.__init__",
            "name",
            True,
            takes_file=True,
            has_companions=hdf5_has_companions,
        )
    ],
    # Its Parquet readers, which also take a store's URL, are in clients.py.
    "pyarrow": [EntryPoint("memory_map", "path", mode=True), EntryPoint("OSFile", "path", True)],
    "pyarrow.csv": [EntryPoint("read_csv", "input_file"), EntryPoint("open_csv", "input_file")],
    "pyarrow.feather": [
        EntryPoint("read_table", "source"),
        EntryPoint("write_feather", "dest", writes=True, second=True),
    ],
    "pyarrow.ipc": [EntryPoint("open_file", "source"), EntryPoint("open_stream", "source")],
    "pyarrow.json": [EntryPoint("read_json", "input_file")],
    "pyarrow.orc": [EntryPoint("ORCFile.__init__", "source")],
    "pyarrow.parquet.core": [EntryPoint("ParquetWriter.__init__", "where", writes=True)],
    "rasterio": [
        EntryPoint(
            "open",
            "fp",
            True,
            takes_opener=True,
            opens_urls=True,
            has_companions=raster_has_companions,
        )
    ],
    "safetensors": [
        EntryPoint("safe_open", "filename"),
        EntryPoint("serialize_file", "filename", writes=True, second=True),
    ],
    "SimpleITK.extra": [
        EntryPoint("ReadImage", "fileName"),
        EntryPoint("WriteImage", "fileName", writes=True, second=True),
    ],
    "soundfile": [EntryPoint("SoundFile.__init__", "file", mode=True, takes_file=True)],
    "torch.serialization": [EntryPoint("save", "f", writes=True, second=True)],
    "torchaudio": [
        EntryPoint("load", "uri", takes_file=True, opens_urls=True),
        EntryPoint("info", "uri", takes_file=True, opens_urls=True),
        EntryPoint("save", "uri", writes=True),
    ],
    "torchcodec.decoders": [
        EntryPoint("AudioDecoder.__init__", "source", takes_file=True, opens_urls=True),
        EntryPoint("VideoDecoder.__init__", "source", takes_file=True, opens_urls=True),
    ],
    "torchvision.io.image": [
        EntryPoint("read_file", "path"),  # `decode_image` and `read_image` call it
        EntryPoint("write_file", "filename", writes=True),
    ],
}


def adapter(entry: EntryPoint, real: Any) -> Any:
    """What takes the place of `real`. Outside a loader it changes nothing."""
    at = int("." in entry.name or entry.second)  # after `self`, or the data

    def call(*args: Any, **keywords: Any) -> Any:
        given = args[at] if len(args) > at else keywords.get(entry.argument)
        if HOOKS.access is None or given is None:
            return real(*args, **keywords)
        mode = entry.mode and (args[at + 1] if len(args) > at + 1 else keywords.get("mode"))
        if entry.writes or (mode or "r") not in ("r", "rb"):
            HOOKS.note_write(given)
            return real(*args, **keywords)
        with contextlib.ExitStack() as stack:
            if type(given) in (list, tuple):  # the slices of a volume
                local = [_stand_in(entry, each, keywords, stack) for each in given]
            else:
                local = _stand_in(entry, given, keywords, stack)
            if len(args) > at:
                return real(*args[:at], local, *args[at + 1 :], **keywords)
            return real(*args, **keywords | {entry.argument: local})

    return _ClassAdapter(real, call) if isinstance(real, type) else call


def _stand_in(
    entry: EntryPoint, given: Any, keywords: dict[str, Any], stack: contextlib.ExitStack
) -> Any:
    """What to give the library in place of `given`. It may add to `keywords`."""
    access, copies, url = HOOKS.access, HOOKS.copies, HOOKS.route(given)
    if access is None or copies is None or url is None or keywords.get("opener"):
        return given
    mounted, scheme = is_path(url), url.partition("://")[0]
    if entry.only_s3 and (scheme != "s3" or "::" in url):
        return given
    if not mounted and (not is_scheme(scheme) or scheme in _ARCHIVE_SCHEMES):
        return given  # a camera's stream, say
    if redact(url).lower().endswith(INDEXES):
        return given
    try:
        reply = access.whole(url)
    except StopSample:
        sample = access.sample
        if not (entry.opens_urls and sample and sample.fatal and sample.fatal.kind == "denied"):
            raise
        sample.fatal, sample.stopped = None, False
        access.warn(
            f"A request to {scheme}:// was refused, so the library is left to make its own, with "
            "no overlap or cache. Give wrap() the credentials in storage_options."
        )
        return given
    except OSError:
        # Each library has its own way to say that a file is missing. OpenCV returns None.
        return given if mounted else os.path.join(os.curdir, redact(url))
    if reply is None or (reply.data is None and (mounted or entry.only_s3)):
        return given
    has_companions = entry.has_companions and entry.has_companions(access, url, reply.data)
    if has_companions and (mounted or entry.opens_urls):
        return given
    if reply.data is None and entry.takes_opener:
        keywords["opener"] = functools.partial(_open_quietly, access)
        return url
    if reply.data is None and entry.takes_file:
        return HOOKS.hook_open(url, "rb")
    return stack.enter_context(copies.use(url, reply))


def refusing_virtual_datasets(real: Any) -> Any:
    """For h5py's `Dataset.__init__`. With its other files out of reach, one reads as its fill."""

    def check(dataset: Any, *args: Any, **keywords: Any) -> None:
        real(dataset, *args, **keywords)
        if HOOKS.access is None or not dataset.is_virtual:
            return
        name = dataset.file.filename
        others = {source.file_name for source in dataset.virtual_sources()} - {"."}
        if name.startswith(spool.folder()) or dataset.file.driver == "fileobj":
            for other in sorted(path for path in others if not os.path.isabs(path)):
                raise OSError(
                    f"the virtual dataset {show(dataset.name)} has its data in {show(other)}, "
                    "which h5py cannot find from a copy of its file. Open that one by its own name."
                )

    return check


def _open_quietly(access: StorageAccess, name: str, mode: str = "rb") -> Any:
    """For a library that looks for many files that need not be there."""
    with access.probing():
        return HOOKS.hook_open(name, mode)


class _ClassAdapter:
    """Stands for a class written in C, whose constructor cannot be replaced."""

    def __init__(self, real: type, call: Callable[..., Any]) -> None:
        self.__wrapped__ = real
        self._call = call

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._call(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self.__wrapped__)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        return (self.__wrapped__,)

    def __or__(self, other: Any) -> Any:
        return self.__wrapped__ | other

    def __ror__(self, other: Any) -> Any:
        return other | self.__wrapped__
