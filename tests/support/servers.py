"""Fixtures for real servers on loopback: `seaweedfs`, `azurite` and `sftp`.

`.ci/stores` installs the first two. Each fixture has `put(key, data)` and `storage_options`.
"""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

TOOLS = Path(__file__).parents[2] / ".tools"
AZURE_ACCOUNT, AZURE_KEY = "testaccount", "ZHVtbXkta2V5"
_numbers = itertools.count()

_SFTP_SERVER = """
import asyncio, sys, asyncssh
class Server(asyncssh.SSHServer):
    def password_auth_supported(self): return True
    def validate_password(self, user, password): return password == "dummy-password"
async def main():
    key = asyncssh.generate_private_key("ssh-ed25519")
    await asyncssh.listen(
        "127.0.0.1", int(sys.argv[1]), server_factory=Server, server_host_keys=[key],
        sftp_factory=True, gss_host=None, config=None,
    )
    await asyncio.Event().wait()
asyncio.run(main())
"""


def free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def tool(path):
    if not (TOOLS / path).exists():
        required = os.environ.get("ASYNCLOAD_REQUIRE_STORES") == "1"
        (pytest.fail if required else pytest.skip)(f".tools/{path} is missing; run .ci/stores")
    return TOOLS / path


@contextlib.contextmanager
def running(command, folder, port, ready=lambda: None, **variables):
    """Start a server, and wait until it listens and `ready()` raises nothing."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **variables}
    with (folder / "log").open("wb") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(command, cwd=folder, env=environment, **streams)
    try:
        deadline = time.monotonic() + 120
        while True:
            try:
                socket.create_connection(("127.0.0.1", port)).close()
                ready()
                break
            except Exception as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"it did not start: {error}\n{(folder / 'log').read_text()}")
                time.sleep(0.1)
        yield
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def seaweedfs_server(tmp_path_factory):
    import boto3
    from botocore.config import Config

    folder = tmp_path_factory.mktemp("seaweedfs")
    kinds = [
        f"{part}.port{grpc}"
        for part in ("s3", "master", "volume", "filer")
        for grpc in ("", ".grpc")
    ]
    ports = dict(zip(kinds, free_ports(8), strict=True))
    command = [tool("seaweedfs/bin/weed"), "server", f"-dir={folder}", "-s3", "-s3.port.iceberg=0"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-volume.max=200", "-master.volumeSizeLimitMB=16", "-volume.minFreeSpace=0"]
    command += [f"-{kind}={port}" for kind, port in ports.items()]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    key, secret = "dummy-key", "dummy-secret"
    client = boto3.session.Session(key, secret, region_name="us-east-1").client(
        "s3", endpoint_url=url, config=Config(request_checksum_calculation="when_required")
    )

    def ready():
        with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou):
            client.create_bucket(Bucket="ready")
        client.put_object(Bucket="ready", Key="a", Body=b"a")

    keys = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
    with running(command, folder, ports["s3.port"], ready, **keys):
        client.close()
        yield client, {"endpoint_url": url, "key": key, "secret": secret}
    for port in ports.values():
        for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            left.unlink()


@pytest.fixture
def seaweedfs(seaweedfs_server):
    (client, options), bucket = seaweedfs_server, f"bucket-{next(_numbers)}"

    def put(key, data):
        client.put_object(Bucket=bucket, Key=key, Body=data)
        return f"s3://{bucket}/{key}"

    client.create_bucket(Bucket=bucket)
    yield SimpleNamespace(bucket=bucket, put=put, storage_options=options)
    client.close()


@pytest.fixture(scope="session")
def azurite_server(tmp_path_factory):
    (port,) = free_ports(1)
    command = [tool("azurite/node_modules/.bin/azurite-blob"), "--blobHost", "127.0.0.1"]
    command += ["--blobPort", str(port), "--inMemoryPersistence", "--disableTelemetry"]
    command += ["--skipApiVersionCheck", "--silent"]
    folder = tmp_path_factory.mktemp("azurite")
    with running(command, folder, port, AZURITE_ACCOUNTS=f"{AZURE_ACCOUNT}:{AZURE_KEY}"):
        yield port


def azure_options(port, secret=f"AccountKey={AZURE_KEY}"):
    endpoint = f"BlobEndpoint=http://127.0.0.1:{port}/{AZURE_ACCOUNT}"
    return {"connection_string": f"AccountName={AZURE_ACCOUNT};{secret};{endpoint}"}


@pytest.fixture
def azurite(azurite_server):
    from azure.storage.blob import ContainerClient

    bucket, options = f"box-{next(_numbers)}", azure_options(azurite_server)
    with ContainerClient.from_connection_string(options["connection_string"], bucket) as client:

        def put(key, data, **how):
            client.upload_blob(key, data, overwrite=True, **how)
            return f"az://{bucket}/{key}"

        client.create_container()
        yield SimpleNamespace(bucket=bucket, put=put, storage_options=options, port=azurite_server)


@pytest.fixture(scope="session")
def sftp_server(tmp_path_factory):
    (port,) = free_ports(1)
    command = [sys.executable, "-c", _SFTP_SERVER, str(port)]
    with running(command, tmp_path_factory.mktemp("sftp"), port):
        yield port


@pytest.fixture(params=["paramiko", "sshfs"])
def sftp(request, sftp_server, tmp_path, register):
    """asyncssh's server, which shows `tmp_path` at `.root`, with each of the two clients."""
    return sftp_through(request.param, sftp_server, tmp_path, register)


def sftp_through(client, port, folder, register):
    if client == "paramiko":
        register("sftp", "fsspec.implementations.sftp.SFTPFileSystem")
        options = {"allow_agent": False, "look_for_keys": False, "host_key_policy": "auto_add"}
    else:
        register("sftp", "sshfs.SSHFileSystem")
        options = {"client_keys": None, "agent_path": None, "config": None, "gss_host": None}
    root = f"sftp://127.0.0.1:{port}{folder}/"
    return SimpleNamespace(
        root=root, storage_options=options | {"username": "me", "password": "dummy-password"}
    )


@pytest.fixture
def register():
    """`fsspec.register_implementation`, undone after the test."""
    import fsspec

    tables = sys.modules["fsspec.registry"]
    saved = [(table, dict(table)) for table in (tables._registry, tables.known_implementations)]

    def register(scheme, implementation):
        tables._registry.pop(scheme, None)
        fsspec.register_implementation(scheme, implementation, clobber=True)

    yield register
    for table, contents in saved:
        table.clear()
        table.update(contents)
