import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from asyncload import (
    DecodeError,
    File,
    Source,
    archives,
    arrays,
    files,
    image_folder,
    manifest,
    mix,
)
from asyncload._cli import main

FIXTURE = Path(__file__).parent / "source-v1.index"


def every_kind():
    """What the fixture holds. Leave it as it is, and add a fixture for a new version."""
    pinned = File("s3://bucket/shard.tar", 512, 10)
    pinned.size, pinned._pinned = 2048, "etag"
    rows = [
        {"file": pinned, "label": 1, "text": "café", "box": [0.5, 1.5], "big": 2**70},
        {"file": File("/data/b"), "label": None, "text": "", "box": [], "big": 2**71},
    ]
    others = [(File("/c"), b"\0", True, np.float32(1), np.arange(2)), "/d", Path("/e")]
    listed = manifest([{"path": "f", "n": 7}], root="/root")
    return Source(rows)[::-1] + Source(others) + mix([listed, ["/g", "/h"]], [1, 2])


def test_version_1_still_opens():
    loaded = Source.load(FIXTURE)
    assert repr(list(loaded)) == repr(list(every_kind()))
    assert loaded[1]["file"]._span() == ("s3://bucket/shard.tar", 512, 10, 2048, None, "etag")
    assert loaded._table.fingerprint() == every_kind()._table.fingerprint()


def test_a_saved_listing_keeps_classes_and_sizes_but_no_version_or_credential(s3):
    s3.put("set/cat/1.jpg", b"123")
    options = {**s3.storage_options, "secret": "hunter2"}
    source = image_folder("s3://data/set", storage_options=options)
    assert source[0][0]._listed
    source.save(s3.root / "data" / "saved")
    assert b"hunter2" not in (s3.root / "data" / "saved").read_bytes()
    loaded = Source.load("s3://data/saved", storage_options=s3.storage_options)
    assert (list(loaded), loaded.classes) == (list(source), ["cat"])
    assert loaded[0][0]._span()[3:] == (3, None, None)
    assert loaded._storage_options == s3.storage_options
    assert loaded._table.fingerprint() == source._table.fingerprint()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (Source(["a"]).map(str), "before .map"),
        (Source(range(3)), "on demand"),
        (Source([(File("a"), object())]), "hold a object"),
    ],
)
def test_code_is_not_saved_and_the_old_file_stays(tmp_path, source, words):
    (tmp_path / "out").write_bytes(b"old")
    with pytest.raises(TypeError, match=words):
        source.save(tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == b"old"


def with_head(**changes):
    out = io.BytesIO()
    with zipfile.ZipFile(FIXTURE) as old, zipfile.ZipFile(out, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, json.dumps(json.loads(data) | changes) if "json" in name else data)
    return out.getvalue()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: b"path\na.jpg\n", "asyncload.manifest"),
        (lambda: FIXTURE.read_bytes()[:-40], "damaged"),
        (lambda: FIXTURE.read_bytes().replace(b"caf", b"cof"), "damaged"),
        (lambda: with_head(version=2), "version 2"),
        (lambda: with_head(table={"object": ["builtins.dict", {}]}), "damaged"),
        (lambda: with_head(table={"array": [0, "|O", [1]]}), "damaged"),
    ],
)
def test_other_files_are_refused(tmp_path, make, words):
    (tmp_path / "bad").write_bytes(make())
    with pytest.raises(DecodeError, match=words) as caught:
        Source.load(tmp_path / "bad")
    assert caught.value.url == str(tmp_path / "bad")


def test_the_index_command(tmp_path, capsys):
    (tmp_path / "set" / "cat").mkdir(parents=True)
    (tmp_path / "set" / "cat" / "1.jpg").write_bytes(b"1")
    folder, out = str(tmp_path / "set"), str(tmp_path / "out")
    assert main(["index", folder, "-o", out]) == 0
    assert list(Source.load(out)) == list(files(folder))
    assert main(["index", folder, "-o", out, "--kind", "image_folder"]) == 0
    assert main(["index", folder + "/*.png", "-o", out]) == 1
    assert "no files match" in capsys.readouterr().err
    assert Source.load(out).classes == ["cat"]


def test_arrays_and_archives_are_saved_too(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(6).reshape(3, 2))
    with zipfile.ZipFile(tmp_path / "shard.zip", "w", zipfile.ZIP_DEFLATED) as shard:
        shard.writestr("a.txt", b"text" * 9)
    source = arrays(tmp_path / "rows.npy") + archives(tmp_path / "shard.zip")
    source.save(tmp_path / "saved")
    for table in Source.load(tmp_path / "saved")._table, Source(list(source))._table:
        found = []
        for index, spans in enumerate(table.span_table().spans([0, 1, 2, 3], (0, 0))):
            payloads = [Path(url).read_bytes()[start:][:length] for url, start, length, *_ in spans]
            found.append(table.filled(index, (0, 0), payloads))
        assert found[2].tolist() == [4, 5]
        assert found[3]["txt"] == b"text" * 9
