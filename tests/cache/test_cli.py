import json
import tarfile

import pytest

import asyncload
from asyncload._cli import main
from tests.cache.helpers import content, fill, flip, hits, home, segments


@pytest.fixture
def command(folder, capsys):
    def run(*args, status=0):
        assert main(["cache", *args, "--cache-dir", str(folder), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def warm(command, s3):
    for n in range(50):
        s3.put(f"train/{n}.bin", content(n))
    options = json.dumps(s3.storage_options)
    return lambda *args, **kw: command("warm", *args, "--storage-options", options, **kw)


def test_warm_fetches_once(warm, command, s3):
    first = warm("s3://data/train")
    assert (first["fetched"], first["fetched_bytes"], first["not_kept"]) == (50, 150_000, 0)
    s3.reset()
    assert warm("s3://data/train/*.bin")["already_cached"] == 50
    assert s3.stats()["get"] == 0
    assert command("info")["entries"] == 50


def test_warm_says_what_did_not_fit(warm, command):
    report = warm("s3://data/train", "--cache-size", "100kB")
    info = command("info")
    assert 0 < report["not_kept"] == 50 - info["entries"] and info["bytes"] <= 100_000


def test_warm_reports_missing_files_of_a_saved_source(warm, tmp_path):
    items = [asyncload.File("s3://data/train/1.bin", 5, 10), asyncload.File("s3://data/gone")]
    asyncload.Source(items).save(tmp_path / "saved")
    report = warm(str(tmp_path / "saved"), "--saved", status=1)
    assert report["fetched_bytes"] == 10 and "s3://data/gone" in report["errors"][0]


def test_warm_takes_the_members_of_archives(warm, s3):
    with tarfile.open(s3.root / "data/a.tar", "w") as tar:
        tar.add(s3.root / "data/train", "train")
    assert warm("s3://data/a.tar", "--archives")["fetched_bytes"] == 150_000


def test_verify_drops_damage_and_rebuilds_the_index(command, open_cache, folder):
    cache = open_cache()
    fill(cache, range(100))
    cache.close()
    flip(segments(folder)[0], 1000)
    assert command("verify", status=1) == {"folders": [str(folder)], "sound": 99, "damaged": 1}
    assert command("verify")["sound"] == 99
    (home(folder) / "index").unlink()
    assert command("verify", status=1)["sound"] == 99


def test_clear_under_a_running_job_keeps_other_files(command, open_cache, folder, warned):
    cache = open_cache()
    fill(cache, range(100))
    (folder / "notes").write_text("mine")
    assert command("info")["bytes_in_use"] > 300_000
    assert command("clear")["removed"] == 100
    assert not segments(folder) and (folder / "notes").read_text() == "mine"
    fill(cache, "a")
    assert hits(cache, [*range(100), "a"]) == ["a"]
    assert not warned


def test_a_running_job_lets_go_of_cleared_segments(command, open_cache, folder):
    cache = open_cache()
    fill(cache, range(100))
    command("clear")
    assert not hits(cache, range(100))
    fill(cache, "a")
    assert [file.path for file in cache.directories[0].opened.values()] == [str(*segments(folder))]


@pytest.mark.parametrize("action", ["info", "verify", "clear"])
def test_looking_at_a_folder_makes_no_cache(action, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("ASYNCLOAD_CACHE_DIR", str(tmp_path))
    assert main(["cache", action]) == 0
    assert str(tmp_path) in capsys.readouterr().out and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["info"], "--cache-dir"),
        (["info", "--cache-dir", "typo"], "no folder"),
        (["warm", "x", "--cache-dir", "c", "--cache-size", "lots"], "'lots'"),
        (["warm", "x", "--cache-dir", "c", "--io-concurrency", "0"], "at least 1"),
    ],
)
def test_mistakes_get_one_line(args, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["cache", *args]) == 1
    error = capsys.readouterr().err
    assert message in error and not list(tmp_path.iterdir())
