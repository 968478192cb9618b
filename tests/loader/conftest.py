import pytest

from asyncload import AsyncDataset
from tests.loader.work import number, write_files


@pytest.fixture
def paths(tmp_path):
    return write_files(tmp_path / "files", 40)


@pytest.fixture
def make(no_leaks):
    """Builds datasets, and closes them after the test."""
    made = []

    def build(source, decode=number, **options):
        made.append(AsyncDataset(source, decode, **{"batch_size": 4} | options))
        return made[-1]

    yield build
    while made:
        made.pop().close()


@pytest.fixture
def s3(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
    return s3
