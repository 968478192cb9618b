import pytest

from tests.frameworks.jobs.common import write_corpus
from tests.frameworks.launch import write_samples, write_shards


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where one module's jobs find their samples, and leave checkpoints and reports."""
    path = tmp_path_factory.mktemp("job")
    write_samples(path / "samples")
    write_shards(path / "shards")
    write_corpus(path)
    return path
