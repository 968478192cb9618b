from asyncload._cli import main
from tests.cli.command import asyncload


def test_demo_compares_three_runs_whatever_the_users_aws_setup(monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "not-in-any-file")
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")
    done = asyncload("demo", "--images", "70")
    out, err = done.stdout, done.stderr
    assert done.returncode == 0, err
    requests = {
        line.partition("  ")[0]: int(line.split()[-1]) for line in out.splitlines() if "x  " in line
    }
    assert list(requests) == ["DataLoader, 8 workers", "asyncload, cold", "asyncload, cached"]
    assert requests["DataLoader, 8 workers"] == 70
    assert requests["asyncload, cold"] >= 70
    assert requests["asyncload, cached"] == 0
    assert "\r" not in err  # no bar, since this is no terminal
    assert "Warning" not in err


def test_demo_refuses_no_images(capsys):
    assert main(["demo", "--images", "0"]) == 1
    assert "--images must be at least 1, got 0" in capsys.readouterr().err
