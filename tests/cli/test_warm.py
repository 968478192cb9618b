import json

import numpy as np
import pytest

from asyncload import AsyncDataset, archives, arrays
from asyncload._cli import main
from tests.formats.helpers import tar_of, written


def test_warming_archives_keeps_their_indexes(s3, tmp_path):
    url, options = s3.put("a.tar", tar_of([("a.txt", b"one")])), s3.storage_options
    arguments = ["--cache-dir", str(tmp_path / "cache"), "--storage-options", json.dumps(options)]
    assert main(["cache", "warm", url, "--archives", *arguments]) == 0
    s3.reset()
    assert len(archives(url, cache_dir=tmp_path / "cache", storage_options=options)) == 1
    assert s3.stats()["get"] == 0


@pytest.mark.parametrize(
    ("name", "remedy"), [("a.tar", "--archives"), ("x.npy", "--saved"), ("a.jpg", None)]
)
def test_warming_whole_files_says_when_training_reads_ranges(s3, tmp_path, capsys, name, remedy):
    options = ["--cache-dir", str(tmp_path), "--storage-options", json.dumps(s3.storage_options)]
    assert main(["cache", "warm", s3.put(name, b"data"), "--json", *options]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["fetched"] == 1
    assert "ranges" in err and remedy in err if remedy else not err


def test_warming_saved_rows_leaves_training_nothing_to_fetch(s3, tmp_path):
    url = s3.put("x.npy", written(np.save, np.ones((8, 100))))
    rows = arrays(url, storage_options=s3.storage_options)
    rows.save(saved := str(tmp_path / "rows.index"))
    cache = str(tmp_path / "cache")
    options = ["--cache-dir", cache, "--storage-options", json.dumps(s3.storage_options)]
    assert main(["cache", "warm", saved, "--saved", *options]) == 0
    s3.reset()
    with AsyncDataset(rows, batch_size=4, cache_dir=cache, num_workers=0) as train:
        assert len(list(train)) == 2
    assert s3.stats()["get"] == 0
