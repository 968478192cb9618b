import json

from asyncload import archives
from asyncload._cli import main
from tests.formats.helpers import tar_of


def test_warming_archives_keeps_their_indexes(s3, tmp_path):
    url, options = s3.put("a.tar", tar_of([("a.txt", b"one")])), s3.storage_options
    arguments = ["--cache-dir", str(tmp_path / "cache"), "--storage-options", json.dumps(options)]
    assert main(["cache", "warm", url, "--archives", *arguments]) == 0
    s3.reset()
    assert len(archives(url, cache_dir=tmp_path / "cache", storage_options=options)) == 1
    assert s3.stats()["get"] == 0
