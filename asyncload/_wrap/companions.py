"""Files that a library reads together with others, and that a lone copy would get wrong."""

import os

from asyncload._errors import redact
from asyncload._storage.urls import as_folder
from asyncload._wrap.access import StorageAccess
from asyncload._wrap.folders import leaf

# Files that only name others, or that are half of a pair.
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
