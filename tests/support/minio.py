"""The `minio` fixture: a real S3 server, with a new bucket for each test."""

import itertools
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

KEY, SECRET = "minio-test-key", "minio-test-secret"
_numbers = itertools.count()


class Minio:
    def __init__(self, program, folder):
        import boto3
        from botocore.config import Config

        self.program, self.folder = program, folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.url = f"http://{self.address}"
        self.bucket = None
        self.client = boto3.session.Session(KEY, SECRET, region_name="us-east-1").client(
            "s3", endpoint_url=self.url, config=Config(retries={"total_max_attempts": 1})
        )

    @property
    def storage_options(self):
        return {"endpoint_url": self.url, "key": KEY, "secret": SECRET}

    @property
    def pid(self):
        return self.process.pid

    def put(self, key, data):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=data)
        return f"s3://{self.bucket}/{key}"

    def start(self):
        from botocore.exceptions import BotoCoreError, ClientError

        log = self.folder / "log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [self.program, "server", self.folder / "data", "--address", self.address],
                env={
                    "PATH": os.environ["PATH"],
                    "HOME": str(self.folder),
                    "MINIO_ROOT_USER": KEY,
                    "MINIO_ROOT_PASSWORD": SECRET,
                    "MINIO_UPDATE": "off",
                    "MINIO_BROWSER": "off",
                },
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        deadline = time.monotonic() + 90
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.client.list_buckets()
            except (BotoCoreError, ClientError):
                time.sleep(0.05)
            else:
                return
        self.stop()
        pytest.fail(f"MinIO did not start:\n{log.read_text()}")

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.client.close()

    def restart(self):
        """Kill the server, and start it again on the same port with the same data."""
        self.stop()
        self.start()


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    bundled = Path(__file__).parents[2] / ".tools/minio/bin/minio"
    program = bundled if bundled.exists() else shutil.which("minio")
    if not program:
        message = "MinIO is not at .tools/minio/bin/minio or on PATH (conda-forge: minio-server)"
        if os.environ.get("ASYNCLOAD_REQUIRE_MINIO") == "1":
            pytest.fail(message)
        pytest.skip(message)
    server = Minio(program, tmp_path_factory.mktemp("minio"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def minio(minio_server):
    minio_server.bucket = f"bucket-{next(_numbers)}"
    minio_server.client.create_bucket(Bucket=minio_server.bucket)
    minio_server.client.close()  # it reconnects when used; no socket outlives a test
    yield minio_server
    minio_server.client.close()
