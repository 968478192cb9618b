"""An environment in which clients of the local server cannot reach the user's own account."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def no_account() -> Iterator[None]:
    """Hide real credentials, profiles, proxies and the metadata service until the block ends."""
    saved = dict(os.environ)
    for name in saved:
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummy-key",
        AWS_SECRET_ACCESS_KEY="dummy-secret",
        AWS_REGION="us-east-1",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_ENDPOINT_URL="http://127.0.0.1:9",  # a client with no endpoint fails on loopback
    )
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(saved)
