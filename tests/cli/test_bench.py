import json
import re
import sys

import pytest

from asyncload import Stats, records
from asyncload._cli import main
from asyncload._cli.bench import Level, advice
from tests.cli.command import asyncload
from tests.formats.helpers import tar_of


@pytest.fixture
def in_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "users_code.py").write_text(
        "import pathlib\n"
        "def decode(data): pathlib.Path(__file__).with_name(data.decode()).touch()\n"
        "def broken(data): raise KeyError('no such field')\n"
    )
    yield
    sys.modules.pop("users_code", None)


def bench(s3, *arguments):
    for index in range(5):
        s3.put(f"set/{index}.bin", b"decoded")
    options = ["--storage-options", json.dumps(s3.storage_options), "--seconds", "0.1"]
    return ["bench", "s3://data/set", *options, *arguments]


def test_measures_each_level_uncached_then_decodes_and_plots(s3, in_project, tmp_path, monkeypatch):
    monkeypatch.setenv("ASYNCLOAD_CACHE_DIR", str(tmp_path / "cache"))
    done = asyncload(*bench(s3, "--levels", "8,2", "--decode", "users_code:decode", "--plot"))
    assert done.returncode == 0, done.stderr
    out = done.stdout
    assert "5 files in s3://data/set" in out
    assert re.findall(r"^(\d+) .* ms", out, re.MULTILINE) == ["2", "8"]
    assert re.search(r"Settings: io_concurrency=[28], num_workers=\d+", out)
    assert (tmp_path / "decoded").exists()
    assert (tmp_path / "asyncload-bench.png").read_bytes().startswith(b"\x89PNG")
    assert not (tmp_path / "cache").exists()


def test_archives_are_measured_by_member_once_asked(s3):
    url = s3.put("a.tar", tar_of((f"{n}.txt", bytes(100)) for n in range(7)))
    options = ["--storage-options", json.dumps(s3.storage_options), "--seconds", "0.1"]
    whole = asyncload("bench", url, *options, "--levels", "2")
    assert "ranges" in whole.stderr and "--archives" in whole.stderr
    members = asyncload("bench", url, *options, "--levels", "2", "--archives")
    assert members.returncode == 0 and "ranges" not in members.stderr
    assert "7 items in" in members.stdout and "items/s" in members.stdout


def test_a_failing_decode_names_the_file(s3, in_project):
    done = asyncload(*bench(s3, "--levels", "2", "--decode", "users_code:broken"))
    assert done.returncode == 1
    assert "s3://data/set/" in done.stderr
    assert "no such field" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--decode", "users_code"], "takes module:function"),
        (["--decode", "users_code:absent"], "has no function 'absent'"),
        (["--decode", "absent_module:decode"], "No module named 'absent_module'"),
        (["--seconds", "nan"], "--seconds must be a positive number"),
        (["--plot", "absent/plot.png"], "no folder 'absent'"),
    ],
)
def test_bad_arguments_are_refused_before_any_request(s3, in_project, capsys, arguments, message):
    assert main(bench(s3, *arguments)) == 1
    assert message in capsys.readouterr().err
    assert s3.stats()["connections"] == 0


def test_bad_levels_are_refused(capsys):
    with pytest.raises(SystemExit):
        main(["bench", ".", "--levels", "4,0"])
    assert "'4,0'" in capsys.readouterr().err


def level(reads, rate, io_processes=1, **stats):
    return Level(reads, rate, 0, Stats(io_processes=io_processes, **stats))


def test_advice_takes_the_fewest_reads_that_come_near_the_best():
    text = advice([level(4, 100), level(16, 950), level(64, 1000, throttled=3)], None)
    assert "Settings: io_concurrency=16\n" in text
    assert "throttled requests from 64" in text
    assert "highest level" not in text


@pytest.mark.parametrize(("limit", "fix"), [("decode", "more cores"), ("storage", "cache_dir")])
def test_advice_names_the_limit(limit, fix):
    waits = {f"{limit}_wait_seconds": 1}
    text = advice([level(4, 100), level(16, 400)], level(16, 90, workers=3, **waits))
    assert "io_concurrency=16, num_workers=3" in text
    assert "highest level" in text
    assert fix in text


def test_the_settings_name_several_io_processes():
    assert "io_concurrency=64, io_processes=5" in advice([level(64, 100, io_processes=5)], None)


def test_files_on_a_local_ssd_are_not_advised_a_cache():
    decoded = level(4, 90, storage_wait_seconds=1, _reads_a_fast_disk=True)
    assert "cache_dir" not in advice([level(4, 100)], decoded)


def test_records_are_not_advised_what_they_refuse(in_project, tmp_path):
    (tmp_path / "slow.py").write_text("def decode(row): return sum(range(300_000))")
    for shard in range(4):
        (tmp_path / f"{shard}.jsonl").write_text('{"n": 1}\n' * 500)
    records(f"{tmp_path}/*.jsonl").save("index")
    done = asyncload(
        *[
            "bench",
            "index",
            "--saved",
            "--seconds",
            "0.5",
            "--levels",
            "4",
            "--decode",
            "slow:decode",
        ]
    )
    assert "Decoding is the limit" in done.stdout and "cache_decoded" not in done.stdout
