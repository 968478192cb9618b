import os

import pytest
from hypothesis import settings

pytest_plugins = [f"tests.support.{name}" for name in ("leaks", "s3", "minio", "mount")]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def isolated_environment():
    """No test sees real credentials, a proxy, the user's cache or a metadata service."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name in ("ASYNCLOAD_CACHE_DIR", "RANK", "WORLD_SIZE", "LOCAL_RANK"):
            patch.delenv(name, raising=False)
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy-key")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        # A test that forgets its endpoint fails on loopback instead of calling AWS.
        patch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
        yield
