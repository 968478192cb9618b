import contextlib
import gzip
import io
import os
import shutil
import subprocess
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import webdataset
from webdataset import tariterators

from asyncload import DecodeError, Source, archives, decoders
from asyncload._cache.store import Cache
from asyncload._sources.archives import index
from asyncload._storage.versions import local_version
from tests.formats.helpers import bits, put, read_all, tar_of, zip_of

FIXTURES = Path(__file__).parent / "fixtures"
MEMBERS = [("a.txt", b"one"), ("a.cls", b"1"), ("d/b.seg.txt", b"two")]
SAMPLES = [{"__key__": "a", "txt": b"one", "cls": b"1"}, {"__key__": "d/b", "seg.txt": b"two"}]


def test_shards_from_webdataset_give_its_samples(tmp_path):
    random = np.random.default_rng(0)
    shards = [str(tmp_path / f"{number}.tar") for number in range(3)]
    for shard in shards:
        with open(shard, "wb") as file, webdataset.TarWriter(file) as writer:
            for number, folder in enumerate(["", "v1.2/", "猫/", "long" * 40 + "/", "", ""]):
                sample = {
                    "__key__": f"{folder}{number % 4}",
                    "seg.png": random.integers(256, size=(5, 4, 3), dtype=np.uint8),
                    "npy": random.random(3),
                    "cls": number,
                    "json": {"n": number},
                    "txt": "é" * number,
                    "BIN": random.bytes(512 * number),
                }
                writer.write(sample)
    # Its own opener leaves files open.
    streams = ({"url": shard, "stream": io.BytesIO(Path(shard).read_bytes())} for shard in shards)
    theirs = list(tariterators.group_by_keys(tariterators.tar_file_expander(streams)))
    for sample in theirs:
        del sample["__url__"]
    ours = read_all(archives(tmp_path / "{0..2}.tar"))
    assert len(ours) == 18 and ours == theirs
    decoded = webdataset.autodecode.Decoder([webdataset.imagehandler("torchrgb8")], partial=True)
    assert bits(list(map(decoders.auto(), ours))) == bits(list(map(decoded, theirs)))


def test_tars_and_zips_together_and_saved(tmp_path):
    paths = [
        put(tmp_path, "1.zip", zip_of(MEMBERS)),
        put(tmp_path, "2.tar", tar_of(MEMBERS[::-1])),
        put(tmp_path, "3.tar", tar_of([])),
        put(tmp_path, "4.zip", zip_of(MEMBERS, zipfile.ZIP_STORED)),
    ]
    source = archives(tmp_path)
    assert read_all(source) == read_all(archives(paths)) == SAMPLES + SAMPLES[::-1] + SAMPLES
    source.save(tmp_path / "saved")
    again = Source.load(tmp_path / "saved")
    assert read_all(again) == read_all(source)
    assert again[0]["txt"]._span()[4:] == (None, source[0]["txt"]._listed)
    assert again._table.fingerprint() == source._table.fingerprint()


def test_scattered_members_join_and_litter_is_left_out(tmp_path):
    litter = ["._a.txt", "d/.DS_Store", "__MACOSX/a.txt", "README", "__meta__/x.json", "Thumbs.db"]
    members = [MEMBERS[0], MEMBERS[2], *((name, b"x") for name in litter), MEMBERS[1]]
    assert read_all(archives(put(tmp_path, "a.tar", tar_of(members)))) == SAMPLES


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
def test_links_from_the_tar_program(tmp_path):
    (tmp_path / "d").mkdir()
    os.link(put(tmp_path, "d/a.txt", b"same"), tmp_path / "d/b.txt")
    os.symlink("a.txt", tmp_path / "d/c.txt")
    subprocess.run(["tar", "cf", "a.tar", "./d"], cwd=tmp_path, check=True)
    found = {sample["__key__"]: sample["txt"] for sample in read_all(archives(tmp_path / "a.tar"))}
    assert found == {"./d/a": b"same", "./d/b": b"same", "./d/c": b"same"}


def link(name, target, kind=tarfile.SYMTYPE):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info.tobuf()


def test_links_may_point_ahead_to_other_folders_and_to_links(tmp_path):
    long = "n" * 150
    data = link("e/ahead.txt", "../a.txt") + link(".#lock.txt", "nowhere")
    data += tar_of([("a.txt", b"1"), (f"{long}.txt", b"2")])[:3072]
    data += link("hard.txt", "./a.txt", tarfile.LNKTYPE) + link("chain.txt", "e/ahead.txt")
    data += link("both.txt", "chain.txt", tarfile.LNKTYPE) + link("far.txt", f"{long}.txt")
    found = read_all(archives(put(tmp_path, "a.tar", data + bytes(1024))))
    assert [(sample["__key__"], sample["txt"]) for sample in found] == [
        *(("e/ahead", b"1"), ("a", b"1"), (long, b"2"), ("hard", b"1")),
        *(("chain", b"1"), ("both", b"1"), ("far", b"2")),
    ]


def test_a_zip_after_a_script(tmp_path):
    assert read_all(archives(put(tmp_path, "a.pyz", b"#!/bin/sh\n" + zip_of(MEMBERS)))) == SAMPLES


def test_the_sample_archives_of_cpython_are_read_or_refused_with_the_cause():
    folder = Path(sysconfig.get_path("stdlib"), "test")
    if not (tars := list(folder.rglob("testtar.tar"))):
        pytest.skip("this Python has no test package")
    with pytest.raises(DecodeError, match="--sparse"):
        archives(tars[0])
    for path in (*folder.rglob("exe_with_zip"), *folder.rglob("ziptestdata.zip")):
        with zipfile.ZipFile(path) as archive:
            for sample in read_all(archives(path)):
                key = sample.pop("__key__")
                assert sample == {ending: archive.read(f"{key}.{ending}") for ending in sample}


@pytest.mark.parametrize("padding", [0, 512, 2 << 20])
def test_tars_joined_by_cat_are_all_read(tmp_path, padding):
    linked = link("c.txt", "a.txt") + tar_of([("a.txt", b"other")])
    data = bytes(padding).join([tar_of([]), tar_of(MEMBERS), linked, tar_of(MEMBERS[2:]), b""])
    others = [{"__key__": key, "txt": b"other"} for key in "ca"]
    assert read_all(archives(put(tmp_path, "all.tar", data))) == SAMPLES + others + SAMPLES[1:]


def test_an_index_that_was_kept_without_the_later_tars_is_not_used(tmp_path):
    path = put(tmp_path, "a.tar", tar_of(MEMBERS) * 2)
    with contextlib.closing(Cache([str(tmp_path / "cache")], None, pytest.fail)) as cache:
        version = f"{path.stat().st_size} {local_version(path.stat())}"
        cache.put(
            f"archive index 1 file://{path}", version, (FIXTURES / "index-v1.bin").read_bytes()
        )
    assert read_all(archives(path, cache_dir=tmp_path / "cache")) == SAMPLES * 2


def test_members_of_every_size_across_chunks(tmp_path):
    random = np.random.default_rng(0)
    sizes = [(4 << 20) - 3072, 1, 9 << 20, 300_000, 0, *random.integers(60_000, size=300), 5 << 20]
    members = [(f"{'n' * 600}{n}.bin", random.bytes(size)) for n, size in enumerate(sizes)]
    found = read_all(archives(put(tmp_path, "a.tar", tar_of(members))))
    assert [(sample["__key__"] + ".bin", sample["bin"]) for sample in found] == members


def zipped_link():
    info = zipfile.ZipInfo("b.txt")
    info.create_system, info.external_attr = 3, 0o120777 << 16
    return zip_of([("a.txt", b"1"), (info, b"a.txt")])


def special(kind, size=0):
    info = tarfile.TarInfo("a.bin")
    info.type, info.size = kind, size
    return info.tobuf(tarfile.GNU_FORMAT) + bytes(1024)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gzip.compress(tar_of(MEMBERS)), "cannot be read by range.*gunzip"),
        (tar_of(MEMBERS, mode="w:xz"), "unxz"),
        (tar_of(MEMBERS)[:1024], "truncated"),
        (tar_of(MEMBERS)[:1024] + b"x" * 2048, "no tar header at byte 1,024"),
        (zip_of(MEMBERS)[:-5], "truncated"),
        (zip_of(MEMBERS, zipfile.ZIP_BZIP2), "bzip2"),
        (tar_of([("a.txt", b""), ("a.TXT", b"")]), "clashes"),
        (tar_of([("README", b"")]), "no samples"),
        (special(tarfile.GNUTYPE_SPARSE), "--sparse"),
        (special(tarfile.XHDTYPE, 1 << 30), "limit"),
        (tar_of(MEMBERS) + gzip.compress(tar_of(MEMBERS)), "neither padding.*truncate -s 4096"),
        (tar_of(MEMBERS) + b"\0" + tar_of(MEMBERS), "neither padding"),
        (tar_of(MEMBERS) + bytes(17 << 20), "partly downloaded"),
        (tar_of(MEMBERS) + tar_of(MEMBERS)[:1024], "truncated"),
        (link("c.txt", "/a.txt") + tar_of(MEMBERS), "'c.txt' is a symbolic link.*tar -h"),
        (link("c.txt", "../a.txt") + tar_of(MEMBERS), "symbolic link"),
        (link("c.txt", "c.txt") + tar_of(MEMBERS), "symbolic link"),
        (link("latest", "d") + tar_of(MEMBERS), "symbolic link"),
        (zipped_link(), "'b.txt' is a symbolic link"),
        (zip_of(MEMBERS) * 2, "several zips"),
        (zip_of(MEMBERS) + zip_of(MEMBERS[:1]), "several zips"),
        (b"<html>", "not a tar or zip"),
        (b"", "not a tar or zip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_file_and_the_cause(tmp_path, data, cause):
    path = put(tmp_path, "culprit", data)
    with pytest.raises(DecodeError, match=cause) as caught:
        archives(path)
    assert str(path) in str(caught.value) and caught.value.url == str(path)


def test_indexing_takes_few_requests_and_then_none(s3, tmp_path, monkeypatch):
    members = [(f"{number}.bin", bytes(9000)) for number in range(1000)]
    s3.put("shards/a.tar", tar_of(members))
    s3.put("shards/b.zip", zip_of(members))
    monkeypatch.setenv("ASYNCLOAD_CACHE_DIR", str(tmp_path))

    def index_shards():
        s3.reset()
        source = archives("s3://data/shards/", storage_options=s3.storage_options)
        return source, sum(s3.stats()[kind] for kind in ("get", "head", "list"))

    first, requests = index_shards()
    assert len(first) == 2000 and requests <= 10
    second, requests = index_shards()
    assert list(second) == list(first) and requests == 1  # the listing
    s3.put("shards/a.tar", tar_of(MEMBERS))
    assert len(index_shards()[0]) == 1002


def test_large_members_are_stepped_over(s3):
    url = s3.put("a.tar", tar_of((f"{number}.bin", bytes(9 << 20)) for number in range(3)))
    assert len(archives(url, storage_options=s3.storage_options)) == 3
    assert s3.stats()["bytes"] < 1 << 20


def test_an_index_from_version_1_opens():
    data = (FIXTURES / "index-v1.bin").read_bytes()
    found = index.loads(data)
    assert (found.keys, found.extensions) == (["a", "d/b"], ["txt", "cls", "seg.txt"])
    assert found.counts.tolist() == [2, 1]
    assert found.records[["start", "length"]].tolist() == [(512, 3), (1536, 1), (2560, 3)]
    for unreadable in (data[:-1], data.replace(b'"version": 1', b'"version": 99'), b"junk"):
        assert index.loads(unreadable) is None


def test_a_source_saved_by_version_1_opens():
    source = Source.load(FIXTURES / "archives-v1.source")
    assert [sample["__key__"] for sample in source] == ["a", "d/b"]
    assert source[1]["seg.txt"]._span()[:3] == ("s3://data/a.tar", 2560, 3)
