import pytest

from tests.loader.conftest import make, s3

__all__ = ["make", "s3"]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Where films are made, once."""
    return tmp_path_factory.mktemp("films")
