import asyncio
import fnmatch
import logging
import os
from unittest import mock

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import asyncload
from asyncload import File, ReadError, Source, files, image_folder, manifest
from asyncload._sources import listing
from asyncload._sources.listing import expand, matcher
from asyncload._storage import local, sync
from tests.storage.helpers import on_loop
from tests.support.scripted import Scripted, reply

NAMES = ["a.jpg", "b.JPG", "s-08.tar", "s-09.tar", "s-10.tar", "x/1.jpg", "x/2.png", "x/y/3.jpg"]
NAMES += ["x2/4.jpg", "z [1]/é #?%+.txt", "{q}/5"]
LITTER = [".DS_Store", "x/._1.jpg", "x/Thumbs.db", "__MACOSX/x/1.jpg", ".git/6.jpg", "x/.7.jpg"]


def write(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(name.encode())


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path, s3):
    """A folder on disk, its URL and the options that reach it."""
    if request.param == "local":
        return tmp_path, f"{tmp_path}/", None
    return s3.root / "data" / "set", "s3://data/set/", s3.storage_options


def test_patterns(place):
    root, url, options = place
    write(root, NAMES + LITTER)
    cases = {
        "": NAMES,
        "**": NAMES,
        "x": NAMES[5:8],
        "x/": NAMES[5:8],
        "a.jpg": ["a.jpg"],
        "*.jpg": ["a.jpg"],
        "**/*.jpg": ["a.jpg", "x/1.jpg", "x/y/3.jpg", "x2/4.jpg"],
        "*/*.jpg": ["x/1.jpg", "x2/4.jpg"],
        "x*/**/*.{png,gif}": ["x/2.png"],
        "*/y/?.jpg": ["x/y/3.jpg"],
        "x?/": ["x2/4.jpg"],
        "s-{08..10}.tar": NAMES[2:5],
        "s-[!0]*": ["s-10.tar"],
        "{x2,x/y,x2}": ["x/y/3.jpg", "x2/4.jpg"],
        "x/.*": ["x/.7.jpg"],
        "z [1]": [NAMES[9]],
        "z [[]1]/*": [NAMES[9]],
        "{q}/*": ["{q}/5"],
    }
    for pattern, expected in cases.items():
        found = files(url + pattern, storage_options=options)
        assert [file.url for file in found] == [url + name for name in expected], pattern
        assert [file.size for file in found] == [len(name.encode()) for name in expected]


def test_no_match_is_one_clear_error(place):
    root, url, options = place
    write(root, NAMES)
    cases = {"nope": "nothing is there", "x2/*.JPG": "such as .*4.jpg", "x*": r"\*\* goes below"}
    cases["s-{08..11}.tar"] = "missing.*s-11.tar"
    for pattern, words in cases.items():
        with pytest.raises(ReadError, match=words) as caught:
            files(url + pattern, storage_options=options)
        assert url + pattern in str(caught.value)


def test_listing_is_narrowed_to_the_literal_start(tmp_path):
    write(tmp_path, NAMES + [f"many/n{n:03}" for n in range(100)])

    async def calls(storage, pattern):
        made = []

        class Watched:
            def list(self, url, *, recursive, prefix="", skip=None):
                made.append((url.removeprefix(str(tmp_path)), recursive, prefix))
                return storage.list(url, recursive=recursive, prefix=prefix)

        await listing.find(Watched(), f"{tmp_path}/{pattern}")
        return made

    assert sync.run(lambda s: calls(s, "s-0*.{tar,zip}"), None) == [("/", False, "s-0")]
    assert sync.run(lambda s: calls(s, "x/**/*.{jpg,png}"), None) == [("/x/", True, "")]
    assert sync.run(lambda s: calls(s, "many/n{000..099}"), None) == [("/many/", False, "n0")]


def test_relative_paths_survive_a_change_of_folder(tmp_path, monkeypatch):
    write(tmp_path, NAMES)
    monkeypatch.chdir(tmp_path / "z [1]")
    for pattern in ".", "*", "./*.txt", f"file://{tmp_path}/z*/*":
        assert [file.url for file in files(pattern)] == [f"{tmp_path}/{NAMES[9]}"]


def test_web_urls_are_looked_up_one_by_one(s3):
    for name in "s1", "s2":
        s3.put(name, b"abc")
    found = files(f"{s3.url}/data/s{{1..2}}?token=x")
    assert [(file.url, file.size) for file in found] == [
        (f"{s3.url}/data/s{n}?token=x", 3) for n in (1, 2)
    ]
    with pytest.raises(ReadError) as caught:
        files(f"{s3.url}/data/s3?token=x")
    assert "token" not in f"{caught.value} {caught.value.url}"


def test_image_folder_numbers_and_orders_as_torchvision_does(place, caplog):
    root, url, options = place
    expected = [
        ("B/1.PNG", 0),
        ("a/z.jpg", 1),
        ("a/sub/1.Jpeg", 1),
        ("a-b/1.webp", 2),
        ("d/1.jpg", 4),
    ]
    ignored = ["top.jpg", "a/notes.txt", "a/._z.jpg", ".ipynb_checkpoints/1.jpg", "c/readme"]
    write(root, [name for name, _ in expected] + ignored)
    with caplog.at_level(logging.WARNING, "asyncload"):
        source = image_folder(url.rstrip("/"), storage_options=options)
    assert [(file.url.removeprefix(url), label) for file, label in source] == expected
    assert source.classes == source[:1].map(str).classes == ["B", "a", "a-b", "c", "d"]
    assert "['c']" in caplog.text
    with pytest.raises(ReadError, match="no images"):
        image_folder(url + "d", storage_options=options)


def test_braces():
    assert expand("{a,b{1,2}}{}{x}") == ["a{}{x}", "b1{}{x}", "b2{}{x}"]
    assert expand("{8..10}") == ["8", "9", "10"]
    assert expand("{010..000..5}") == ["010", "005", "000"]
    with pytest.raises(ValueError, match="1,000,000"):
        expand("{0..99999999999}")


@given(
    st.lists(st.sampled_from([*"ab.+*?", "[ab]", "[!a]", "[a-c]", "[]a]"]), max_size=5).map(
        "".join
    ),
    st.text("abc.+]\n", max_size=5),
)
def test_a_name_matches_as_fnmatch_says(pattern, name):
    assert bool(matcher([pattern]).fullmatch(name)) == fnmatch.fnmatchcase(name, pattern)


def test_any_fsspec_scheme():
    memory = fsspec.filesystem("memory")
    memory.pipe(
        {"/sources/cat/1.jpg": b"1", "/sources/cat/.DS_Store": b"", "/sources/m": b"cat/1.jpg"}
    )
    try:
        expected = [File("memory://sources/cat/1.jpg")]
        assert (
            list(files("memory://sources/*/*")) == list(files("memory://sources/cat")) == expected
        )
        assert [row["path"] for row in manifest("memory://sources/m")] == expected
        image_folder("memory://sources").save("memory://sources/saved")
        assert list(Source.load("memory://sources/saved")) == [(expected[0], 0)]
    finally:
        memory.rm("/sources", recursive=True)


def test_targets_follow_subsets_sums_and_saving(tmp_path):
    for name in "a/1.jpg", "b/1.jpg", "b/2.jpg":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    images = asyncload.image_folder(tmp_path)
    images.save(tmp_path / "saved")
    for source in images, sum([images[::-1], images.map(tuple)]), Source.load(tmp_path / "saved"):
        assert source.targets == [label for _, label in source]
    assert sum([images, images]).targets == [0, 1, 1] * 2
    for other in asyncload.files(tmp_path), asyncload.mix([images]), images + ["c"]:  # noqa: RUF005
        assert not hasattr(other, "targets")


def test_an_empty_object_named_as_a_folder_is_not_a_sample(gcs):
    for marker in "train", "train/cat", "train/cat/__MACOSX", "train/dog.jpg", "train/empty.txt":
        gcs.put(marker, b"")
    images = [gcs.put(f"train/{name}", b"x") for name in ("cat/0.jpg", "dog.jpg/1.jpg")]
    root, options = gcs.root + "train", {"storage_options": gcs.storage_options}
    everything = [*images, f"{root}/empty.txt"]
    for pattern, expected in {
        **dict.fromkeys([root, root + "/", root + "/**", gcs.root], everything),
        **dict.fromkeys([root + "/*", root + "/empty.txt"], everything[2:]),
        root + "/{cat,dog.jpg}": images,
    }.items():
        assert [file.url for file in files(pattern, **options)] == expected
    assert [file.url for file, _ in image_folder(root, **options)] == images
    with pytest.raises(ReadError, match="is a folder"):
        asyncload.arrays(root, dtype="uint8", **options)


@pytest.mark.parametrize("folder", ["s3://b/train", "s3://b/train/"])
@on_loop
async def test_nor_is_one_on_s3(folder):
    sizes = {"train": 0, "train/cat": 0, "train/cat/0.jpg": 1, "train/cat/1.jpg": 1}

    def answer(request):
        if "list-type" not in request.target:
            return reply(200 if request.target == "/b/train" else 404)
        keys = list(sizes)[1:]
        rows = [f"<Contents><Key>{k}</Key><Size>{sizes[k]}</Size></Contents>" for k in keys]
        return reply(200, f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode())

    async with Scripted(answer) as server:
        found = await asyncio.to_thread(files, folder, storage_options={"endpoint_url": server.url})
    assert [file.url for file in found] == ["s3://b/train/cat/0.jpg", "s3://b/train/cat/1.jpg"]


def test_folders_that_share_an_inode_number_are_no_loop(tmp_path, monkeypatch):
    def as_on_btrfs(real):
        def stat(*arguments, **options):
            found = real(*arguments, **options)
            fields = found[0], 256, *found[2:]
            return os.stat_result(fields, found.__reduce__()[1][1])

        return stat

    write(tmp_path, ["set/a/b/1.jpg", "set/2.jpg", "other/3.jpg"])
    (tmp_path / "set/a/linked").symlink_to("../../other")
    (tmp_path / "set/a/b/loop").symlink_to("../..")
    with monkeypatch.context() as patch:
        for name in "stat", "lstat":
            patch.setattr(os, name, as_on_btrfs(getattr(os, name)))
        found = [file.url.removeprefix(f"{tmp_path}/set/") for file in files(tmp_path / "set")]
    assert found == ["2.jpg", "a/b/1.jpg", "a/linked/3.jpg"]


def test_files_on_mountpoint_s3_are_listed_without_a_stat_each(tmp_path, monkeypatch):
    write(tmp_path, ["set/cat/1.jpg", "set/cat/2.jpg"])
    table = tmp_path / "mountinfo"
    table.write_text(f"1 1 0:9 / {tmp_path}/set ro - fuse mountpoint-s3 ro\n")
    monkeypatch.setattr(local, "_TABLE", table)
    with mock.patch("os.lstat", wraps=os.lstat) as lstat:
        found = [file for file, _ in image_folder(tmp_path / "set")]
    assert [(file.url[-5:], file.size) for file in found] == [("1.jpg", None), ("2.jpg", None)]
    assert not [call for call in lstat.call_args_list if str(call.args[0]).endswith(".jpg")]
    assert len(asyncload.arrays(tmp_path / "set/cat/*", dtype="uint8")) == 26
