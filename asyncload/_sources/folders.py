"""Sources made by listing: `files` and `image_folder`."""

import logging
import os

import numpy as np

from asyncload._arguments import check_options
from asyncload._errors import ReadError, redact, show
from asyncload._sources.columns import Files, Numbers, Records
from asyncload._sources.compact import Compact
from asyncload._sources.file import url_text
from asyncload._sources.listing import Options, absolute, is_junk, searching
from asyncload._sources.source import Source, source_of
from asyncload._storage import sync
from asyncload._storage.base import Info, as_folder
from asyncload._storage.router import Storage

# Those of torchvision's ImageFolder, so that both find the same samples.
_IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


def files(pattern: str | os.PathLike[str], *, storage_options: Options = None) -> Source:
    """A `File` for each file under a folder or prefix, or matching a glob, sorted by path.

    Local paths become absolute. Only what follows the pattern's literal start is listed. Folder
    markers and junk files are left out: `.DS_Store`, `._*`, `__MACOSX`, `@eaDir`, `Thumbs.db`,
    `desktop.ini` and `_SUCCESS`. So are other names that start with a dot, unless the pattern has
    the dot, as `.*` does.

    A glob is case-sensitive, and may hold:

    - `*`, `?`, `[a-z]` or `[!a-z]`, for any text or one character within a name;
    - `**`, for any number of folders, or none;
    - `{jpg,png}`, for each choice;
    - `{000..123}` or `{0..100..10}`, for each number, with both ends included and padded as
      written, up to 1,000,000 names;
    - `[*]` or `[[]`, for that character itself.

    Args:
        pattern: A folder, a prefix or a glob. `data/train` matches every file below that folder,
            and nothing in `data/train2`.
        storage_options: Credentials and settings, as fsspec spells them.

    Raises:
        ReadError: Nothing matches, or a name is missing from a pattern that has braces and no
            wildcard.
    """
    return Source(url_text("pattern", pattern), storage_options=storage_options)


def image_folder(url: str | os.PathLike[str], *, storage_options: Options = None) -> Source:
    """`(File, class_index)` for each image under `url/class_name/`, with the names in `.classes`.

    Classes are numbered, and images ordered, as by torchvision's `ImageFolder`. `.targets` has each
    image's class index. A hidden folder is not a class, and a folder with no images keeps its
    number, with a warning.

    Images are the files at any depth that end in `.jpg`, `.jpeg`, `.png`, `.ppm`, `.bmp`, `.pgm`,
    `.tif`, `.tiff` or `.webp`, in any letter case.

    Args:
        url: The folder or prefix that holds a folder for each class.
        storage_options: Credentials and settings, as fsspec spells them.
    """
    root, options = as_folder(absolute(url_text("url", url))), check_options(storage_options)
    images = sync.run(lambda storage: _images_by_class(storage, root), options)
    found = [info for members in images.values() for info in members]
    if not found:
        raise ReadError(
            f"no images are in class folders under {show(root)}: expected paths such as "
            f"{show(root)}cat/1.jpg, ending in one of {' '.join(_IMAGE_ENDINGS)}. "
            "For files without classes, use asyncload.files",
            url=redact(root),
        )
    if empty := [name for name, members in images.items() if not members]:
        logging.getLogger("asyncload").warning(
            "These folders under %s hold no images, and still count as classes: %.300r",
            show(root),
            empty,
        )
    labels = np.repeat(np.arange(len(images)), [len(members) for members in images.values()])
    items = Records([Files.listed_as(found), Numbers(labels)])
    return source_of(Compact(items, len(found), list(images)), options)


async def _images_by_class(storage: Storage, root: str) -> dict[str, list[Info]]:
    storage.omit_costly_sizes()
    async with searching(storage, root) as search:
        top = await search.entries(root, recursive=False)
        names = sorted(name[:-1] for name, info in top if info.is_folder and not is_junk(name))
        entries = await search.entries(root, recursive=True) if names else []
    images: dict[str, list[Info]] = {name: [] for name in names if name}
    for path, info in entries:
        name, inside, _ = path.partition("/")
        is_image = path.lower().endswith(_IMAGE_ENDINGS) and not is_junk(path)
        if is_image and inside and name in images:
            images[name].append(info)
    for members in images.values():
        members.sort(key=lambda info: info.url.rpartition("/"))
    return images
