"""Libraries that make their own requests get their own results, with overlap and the cache."""

import contextlib
import datetime
import http.server
import io
import json
import threading
import urllib.request

import boto3
import fsspec
import pandas
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
import requests
import s3fs
from botocore.config import Config

from asyncload._wrap import sandbox
from tests.support.minio import KEY, SECRET
from tests.support.s3 import LabS3
from tests.wrap.support import Calls, flat, loader, samples
from tests.wrap.test_scouts import png

COUNT = 48
needs_scouts = pytest.mark.skipif(not sandbox.available(), reason="needs Linux with seccomp")


def outcome(function):
    try:
        return function()
    except Exception as error:
        return type(error).__name__, getattr(error, "response", None) and str(error).split(":")[0]


def compare(calls, tmp_path, **options):
    """Each call's outcome in a cold pass and a cached one, which must be the library's own."""
    dataset = Calls(lambda self, index: outcome(calls[index]), len(calls))
    [expected] = in_fork(lambda: [outcome(call) for call in calls])
    with loader(
        dataset, sampler=range(len(calls)), cache_dir=tmp_path / "cache", **options
    ) as wrapped:
        assert flat(wrapped) == expected
        assert flat(wrapped) == expected
        return expected, wrapped.stats()


def in_fork(function):
    """With no hooks, and leaving no connection open here."""
    from torch.utils.data import DataLoader

    dataset = Calls(lambda *_: function())
    return DataLoader(dataset, None, num_workers=1, collate_fn=lambda x: x, timeout=60)


def parquet(value):
    pq.write_table(pa.table({"a": [value]}), file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def other_endpoint(tmp_path, minio):
    """A second server, with the same bucket and keys and other contents."""
    (tmp_path / "other" / minio.bucket).mkdir(parents=True)
    (tmp_path / "other" / minio.bucket / "a b+c").write_bytes(b"elsewhere")
    (tmp_path / "other" / minio.bucket / "t.parquet").write_bytes(parquet(2))
    minio.client.put_object(
        Bucket=minio.bucket, Key="a b+c", Body=b"0123456789", Metadata={"k": "v"}
    )
    minio.put("t.parquet", parquet(1))
    minio.client.close()
    with LabS3(tmp_path / "other") as server:
        yield server.storage_options["endpoint_url"]


@pytest.mark.minio
@pytest.mark.parametrize("validate", [True, False])
def test_boto3(minio, other_endpoint, tmp_path, validate):
    def client(secret=SECRET, url=minio.url, key=KEY):
        config = Config(retries={"total_max_attempts": 1})
        return boto3.Session(key, secret, region_name="us-east-1").client(
            "s3", endpoint_url=url, config=config
        )

    own, refused = client(), client("wrong", key="another")
    other, where = client(url=other_endpoint), {"Bucket": minio.bucket, "Key": "a b+c"}

    def get(client, **more):
        reply = client.get_object(**where | more)
        reply["Body"].set_socket_timeout(5)
        status = reply.pop("ResponseMetadata")["HTTPStatusCode"]
        return reply.pop("Body").read(), status, reply

    def download():
        own.download_fileobj(*where.values(), file := io.BytesIO())
        own.download_file(*where.values(), tmp_path / "copy")
        return file.getvalue(), (tmp_path / "copy").read_bytes()

    calls = [
        lambda: get(own),
        lambda: get(refused),
        lambda: get(other)[0],
        lambda: get(own, Range="bytes=2-4"),
        lambda: get(own, Range="bytes=-3"),
        lambda: get(own, Range="bytes=50-"),
        lambda: get(own, Key="missing"),
        lambda: get(own, IfMatch='"other"'),
        lambda: get(own, ResponseContentType="text/x-mine"),
        lambda: get(own, IfModifiedSince=datetime.datetime(2100, 1, 1)),
        lambda: own.head_object(**where)["Metadata"],
        download,
    ]
    expected, stats = compare(calls, tmp_path, cache_validate=validate)
    assert [each[0] for each in expected[:2]] == [b"0123456789", "ClientError"]
    assert expected[2] == b"elsewhere" and expected[6][0] == "NoSuchKey"
    assert stats.cache_hits >= 5


@pytest.mark.minio
@pytest.mark.parametrize("library", ["boto3", "fsspec"])
def test_a_write_by_the_library_is_read_back(minio, tmp_path, library):
    for index in range(8):
        minio.put(str(index), b"old")

    def get(self, index):
        if library == "fsspec":
            fs = s3fs.S3FileSystem(**minio.storage_options)
            before = fs.cat_file(f"{minio.bucket}/{index}")
            fs.pipe_file(f"{minio.bucket}/{index}", b"new")
            return before, fs.cat_file(f"{minio.bucket}/{index}")
        where = {"Bucket": minio.bucket, "Key": str(index)}
        before = minio.client.get_object(**where)["Body"].read()
        minio.client.put_object(**where, Body=b"new")
        return before, minio.client.get_object(**where)["Body"].read()

    minio.client.close()
    assert samples(Calls(get, 8), cache_dir=tmp_path) == [(b"old", b"new")] * 8


@pytest.mark.minio
def test_fsspec_and_pyarrow(minio, other_endpoint, tmp_path, monkeypatch):
    name, table = f"{minio.bucket}/a b+c", f"{minio.bucket}/t.parquet"
    for variable, value in (("ACCESS_KEY_ID", KEY), ("SECRET_ACCESS_KEY", SECRET)):
        monkeypatch.setenv(f"AWS_{variable}", value)
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)

    def fs(**options):
        return s3fs.S3FileSystem(**minio.storage_options | options)

    def arrow(secret=SECRET, url=minio.url):
        options = {"access_key": KEY, "secret_key": secret, "region": "us-east-1"}
        return pyarrow.fs.S3FileSystem(endpoint_override=url, **options)

    def opened(fs):
        with fs.open(name) as file:
            return file.seek(3), file.read(4), file.size, file.metadata()

    calls = [
        lambda: fs().cat_file(name),
        lambda: fs(secret="wrong").cat_file(name),
        lambda: fs(endpoint_url=other_endpoint).cat_file(name),
        lambda: [fs().cat_file(name, *span) for span in ((2, 5), (-3, None), (4, None), (8, 99))],
        lambda: fs().cat_ranges([name] * 2, [0, 5], [2, 7]),
        lambda: fs().cat_file(name + "missing"),
        lambda: opened(fs()),
        lambda: opened(fs(secret="wrong")),
        lambda: fsspec.open(f"s3://{name}missing").open(),
        lambda: fsspec.open(f"s3://{name}", "rt").open().read(),
        lambda: pq.read_table(table, filesystem=arrow()).to_pydict(),
        lambda: pq.read_table(table, filesystem=arrow("wrong")),
        lambda: pq.read_table(table, filesystem=arrow(url=other_endpoint)).to_pydict(),
        lambda: pq.read_table(table + "missing", filesystem=arrow()),
        lambda: pq.ParquetFile(table, filesystem=fs()).read_row_group(0).to_pydict(),
        lambda: pq.read_table(f"s3://{table}", columns=["a"]).to_pydict(),
        lambda: pandas.read_parquet(f"s3://{table}").to_dict(),
        lambda: pandas.read_parquet(f"s3://{table}", storage_options={"key": KEY, "secret": "no"}),
    ]
    expected, stats = compare(calls, tmp_path)
    assert expected[:3] == [b"0123456789", ("PermissionError", None), b"elsewhere"]
    assert expected[10:13] == [{"a": [1]}, ("OSError", None), {"a": [2]}]
    assert stats.cache_hits >= 10


def test_pyarrows_readers_on_a_mount(tmp_path):
    (data := tmp_path / "data/year=2020").mkdir(parents=True)
    table = pa.table({"a": [1, 2]})
    for folder in (data, data.parent):
        pq.write_table(table, folder / "t.parquet")
    pyarrow.feather.write_feather(table, arrow := str(data.parent / "t.arrow"))
    with pa.output_stream(csv := str(data.parent / "t.csv.gz")) as file:
        pyarrow.csv.write_csv(table, file)
    calls = [
        lambda: pq.read_table(data.parent / "t.parquet").to_pydict(),
        lambda: pq.read_table(data / "t.parquet").to_pydict(),
        lambda: pq.read_table(data).to_pydict(),
        lambda: pq.read_table(data.parent / "missing.parquet"),
        lambda: pyarrow.feather.read_table(arrow).to_pydict(),
        lambda: pa.ipc.open_file(pa.memory_map(arrow)).read_all().to_pydict(),
        lambda: pyarrow.csv.read_csv(csv).to_pydict(),
    ]
    expected, stats = compare(calls, tmp_path, remote=data.parent)
    assert expected[0] == expected[-1] == {"a": [1, 2]} and stats.cache_hits >= 3


@contextlib.contextmanager
def serving(answer):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, headers = answer(self)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


@pytest.mark.parametrize("library", ["requests", "urllib"])
def test_a_plain_get_under_a_listed_prefix(tmp_path, library):
    import gzip

    service_calls = []

    def site(data):
        def answer(request):
            headers = request.headers
            if request.path == "/service":
                service_calls.append(1)
                return 200, b"done", {"ETag": '"1"'}
            if headers["Authorization"] != "good":
                return 403, b"no", {}
            if request.path == "/files/moved":
                return 302, b"", {"Location": "/files/a"}
            if request.path != "/files/a":
                return 404, b"missing", {}
            if headers["If-None-Match"] == '"1"':
                return 304, b"", {}
            if headers["Range"]:
                return 206, data[2:5], {"ETag": '"1"', "Content-Range": "bytes 2-4/10"}
            if "gzip" in headers["Accept-Encoding"]:
                return 200, gzip.compress(data), {"ETag": '"1"', "Content-Encoding": "gzip"}
            return 200, data, {"ETag": '"1"'}

        return serving(answer)

    def get(url, **headers):
        headers = {"Authorization": "good", **headers}
        if library == "requests":
            reply = requests.get(url, headers=headers, timeout=30)
            return reply.status_code, reply.content, reply.url, reply.headers.get("ETag")
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as reply:
            return reply.status, reply.read(), reply.url, reply.headers["ETag"]

    with site(b"0123456789") as one, site(b"abcdefghij") as two:
        calls = [
            lambda: get(f"{one}/files/a"),
            lambda: get(f"{two}/files/a"),
            lambda: get(f"{one}/files/a", Authorization="bad"),
            lambda: get(f"{one}/files/a", Range="bytes=2-4"),
            lambda: get(f"{one}/files/missing"),
            lambda: get(f"{one}/files/moved"),
            lambda: get(f"{one}/service"),
        ]
        expected, stats = compare(calls, tmp_path, remote=[f"{one}/files/", two])
    assert [each[1] for each in expected[:2]] == [b"0123456789", b"abcdefghij"]
    assert len(service_calls) == 3 and stats.cache_hits >= 3


@needs_scouts
@pytest.mark.parametrize("parts", [["images"], ["images", "masks"]], ids=["one", "pair"])
@pytest.mark.parametrize("library", ["boto3", "fsspec", "requests"])
def test_one_worker_keeps_many_reads_in_flight(ambient_s3, monkeypatch, tmp_path, library, parts):
    """The boto3 client is built on first use, and its credentials come from a server."""
    s3, clients, endpoint = ambient_s3, [], ambient_s3.storage_options["endpoint_url"]
    for part in parts:
        for index in range(COUNT):
            s3.put(f"{part}/{index}.png", png(index))
    s3.set(latency_ms=150)

    def fetch(key):
        if library == "fsspec":
            return fsspec.open(f"s3://data/{key}").open().read()
        if library == "requests":
            return requests.get(f"{endpoint}/data/{key}", timeout=30).content
        clients[:] = clients or [boto3.Session().client("s3")]
        return clients[0].get_object(Bucket="data", Key=key)["Body"].read()

    role = {"AccessKeyId": "role", "SecretAccessKey": "dummy", "Token": "t"}
    role["Expiration"] = "2100-01-01T00:00:00Z"
    dataset = Calls(lambda self, index: [fetch(f"{part}/{index}.png") for part in parts], COUNT)
    with serving(lambda _: (200, json.dumps(role).encode(), {})) as credentials:
        if library == "boto3":
            monkeypatch.delenv("AWS_ACCESS_KEY_ID")
            monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
            monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", credentials)
        with loader(dataset, remote=endpoint, cache_dir=tmp_path) as wrapped:
            assert flat(wrapped) == [[png(index)] * len(parts) for index in range(COUNT)]
            assert s3.stats()["peak_in_flight"] >= 16
            s3.set(latency_ms=0)
            s3.reset()
            assert flat(wrapped) == [[png(index)] * len(parts) for index in range(COUNT)]
            assert s3.stats()["bytes"] == 0


@needs_scouts
def test_each_profiles_keys_go_only_to_its_own_endpoint(tmp_path, monkeypatch):
    seen, lines = (
        {"a": set(), "b": set()},
        "[{0}]\naws_access_key_id={0}\naws_secret_access_key=x\n",
    )
    (tmp_path / "keys").write_text("".join(map(lines.format, seen)))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))

    def site(name):
        def answer(request):
            seen[name].add(request.headers["Authorization"].partition("=")[2].partition("/")[0])
            return 200, name.encode(), {}

        return serving(answer)

    def get(self, index):
        return [each.get_object(Bucket="data", Key=str(index))["Body"].read() for each in clients]

    with site("a") as one, site("b") as two:
        sessions = [boto3.Session(profile_name=name, region_name="us-east-1") for name in seen]
        clients = [
            s.client("s3", endpoint_url=u) for s, u in zip(sessions, (one, two), strict=True)
        ]
        assert samples(Calls(get, COUNT), sampler=range(COUNT)) == [[b"a", b"b"]] * COUNT
    assert seen == {"a": {"a"}, "b": {"b"}}
