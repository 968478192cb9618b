from tests.loader.conftest import make, s3  # noqa: F401
