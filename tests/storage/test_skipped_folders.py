"""Listing a folder does not enter the folders that it would leave out."""

import errno
import os

import pytest

import asyncload

SKIPPED = ["lost+found", ".Trash-1000", ".snapshot", "cat/__MACOSX"]


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Permissions do not stop the superuser, so the refusal is imitated."""
    for folder in [*SKIPPED, "cat"]:
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "1.jpg").touch()
    scandir = os.scandir

    def guarded(path):
        if isinstance(path, str) and path.rstrip("/").endswith(tuple(SKIPPED)):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    return tmp_path


@pytest.mark.parametrize("pattern", ["", "/**/*.jpg", "/*/*.jpg"])
def test_files(root, pattern):
    assert [file.url for file in asyncload.files(f"{root}{pattern}")] == [f"{root}/cat/1.jpg"]


def test_image_folder(root):
    assert [file.url for file, _ in asyncload.image_folder(root)] == [f"{root}/cat/1.jpg"]


@pytest.mark.parametrize("pattern", ["/.snapshot", "/**/.snapshot/*"])
def test_a_hidden_folder_is_entered_when_named(root, pattern):
    with pytest.raises(asyncload.ReadError, match="permission denied"):
        asyncload.files(f"{root}{pattern}")
