import multiprocessing
import os

import pytest
from hypothesis import settings

from benchmarks.harness import ray_cluster
from tests.order.drive import new_process

pytest_plugins = [
    f"tests.support.{name}" for name in ("leaks", "s3", "minio", "mount", "servers", "stand_ins")
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_STORAGE_VARIABLES = ("AWS_", "FSSPEC_", "AZURE_", "GOOGLE_", "GCS", "STORAGE_EMULATOR", "HF_")
_NO_OUTSIDE = {
    "HF_ENDPOINT": "http://127.0.0.1:9",
    "HF_TOKEN_PATH": os.devnull,
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "NO_GCE_CHECK": "true",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # it would ask a gRPC service about each bucket
    **ray_cluster.OFFLINE,
}


def pytest_configure():
    """huggingface_hub, google-auth and Ray read their variables on import, before any fixture."""
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        del os.environ[name]
    os.environ.update(_NO_OUTSIDE)
    multiprocessing.set_start_method("fork", force=True)  # for DataLoader, on Python 3.14 too


@pytest.fixture(autouse=True, scope="session")
def isolated_environment():
    """No test sees real credentials, a proxy, the user's cache or a metadata service."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(_STORAGE_VARIABLES) or name.lower().endswith("_proxy"):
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
        for name, value in _NO_OUTSIDE.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True)
def no_earlier_datasets():
    """A default seed does not depend on the tests that ran before."""
    new_process()
