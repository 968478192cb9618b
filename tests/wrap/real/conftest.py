"""These need the environment that `make test-datasets` builds, and are not collected elsewhere."""

import os
import tempfile

import pytest

from asyncload._storage import local
from benchmarks.mount import serve

if os.environ.get("ASYNCLOAD_REAL_DATASETS"):
    _settings = tempfile.TemporaryDirectory()
    os.environ.update(
        NO_ALBUMENTATIONS_UPDATE="1",
        ALBUMENTATIONS_NO_TELEMETRY="1",
        YOLO_OFFLINE="true",
        YOLO_AUTOINSTALL="false",
        YOLO_CONFIG_DIR=_settings.name,
        HF_HUB_OFFLINE="1",
        HF_DATASETS_OFFLINE="1",
        DO_NOT_TRACK="1",
    )
else:
    collect_ignore_glob = ["*"]


@pytest.fixture
def places(s3, monkeypatch):
    """One folder: on the local disk, on the mount, and as a bucket that needs no options."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
    with serve(s3.root, 1) as (point, _):
        local.forget()
        yield s3.root / "data", str(point / "data"), "s3://data"
