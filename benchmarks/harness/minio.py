"""A real S3 server holding the first files of a bucket. Its data is kept between runs."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks import data

OBJECTS = 4_096


def _wait_for(client, server: subprocess.Popen) -> None:
    from botocore.exceptions import BotoCoreError, ClientError

    deadline = time.monotonic() + 60
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(BotoCoreError, ClientError):
            client.list_buckets()
            return
        time.sleep(0.1)
    raise RuntimeError("MinIO did not start; its error is printed above")


def _fill(client, files: data.Files) -> None:
    def put(index: int) -> None:
        body = files.path(index).read_bytes()
        client.put_object(Bucket=files.bucket, Key=files.key(index), Body=body)

    with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou):
        client.create_bucket(Bucket=files.bucket)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(put, range(OBJECTS)))


@contextlib.contextmanager
def minio_with(files: data.Files) -> Iterator[dict]:
    """Yield the environment variables that point a client at the server."""
    import boto3

    bundled = data.CHECKOUT / ".tools" / "minio" / "bin" / "minio"
    if not (program := bundled if bundled.exists() else shutil.which("minio")):
        raise FileNotFoundError(f"MinIO is not at {bundled} or on PATH (conda-forge: minio-server)")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folder, url = data.ROOT.parent / "minio", f"http://127.0.0.1:{port}"
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_SCANNER_SPEED": "slowest",
    }
    (folder / "data").mkdir(parents=True, exist_ok=True)
    command = [program, "server", folder / "data", "--quiet", "--address", f"127.0.0.1:{port}"]
    with subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL) as server:
        try:
            with contextlib.closing(boto3.client("s3", endpoint_url=url)) as client:
                _wait_for(client, server)
                if not (stamp := folder / f"{files.bucket}-{OBJECTS}").exists():
                    _fill(client, files)
                    stamp.touch()
            yield {"AWS_ENDPOINT_URL": url}
        finally:
            server.kill()
