"""Signatures, settings, credentials and regions."""

import asyncio
import json
import subprocess
import sys
from datetime import UTC, datetime

import botocore.auth
import botocore.awsrequest
import botocore.credentials
import botocore.session
import pytest
from botocore.utils import percent_encode, percent_encode_sequence
from hypothesis import given
from hypothesis import strategies as st

from asyncload._storage import sync
from asyncload._storage.s3 import credentials
from asyncload._storage.s3.credentials import Signer, encode_key, encode_query
from asyncload._storage.s3.listing import split_url
from asyncload._storage.s3.settings import Keys, resolve
from tests.storage.helpers import fetch, listed, noise, on_loop, opened, refusal, until
from tests.support.scripted import Scripted, reply, s3_error

texts = st.text(min_size=1, max_size=30) | st.text("/.+%~ a?#&=", min_size=1, max_size=12)


@given(
    key=texts,
    query=st.dictionaries(st.sampled_from(["prefix", "start-after", "list-type"]), texts),
    method=st.sampled_from(["GET", "HEAD"]),
    token=st.sampled_from([None, "to+ken/=="]),
    pays=st.booleans(),
    now=st.integers(10**9, 4 * 10**9),
)
def test_the_signer_agrees_with_botocore(key, query, method, token, pays, now):
    signer = Signer(Keys("AK", "se/cret", token), "host.test:9000", "eu-west-1", pays)
    signer.headers("GET", "/", "", now - 86400)  # nothing of an earlier day may linger
    lines = signer.headers(method, f"/b/{encode_key(key)}", encode_query(query), now)
    ours = dict(line.split(": ", 1) for line in lines.splitlines())

    url = f"http://host.test:9000/b/{percent_encode(key, '/~')}?{percent_encode_sequence(query)}"
    headers = {"x-amz-request-payer": "requester"} if pays else {}
    request = botocore.awsrequest.AWSRequest(method, url, headers)
    request.context["timestamp"] = datetime.fromtimestamp(now, UTC).strftime("%Y%m%dT%H%M%SZ")
    keys = botocore.credentials.Credentials("AK", "se/cret", token)
    auth = botocore.auth.S3SigV4Auth(keys, "s3", "eu-west-1")
    auth._modify_request_before_signing(request)
    to_sign = auth.string_to_sign(request, auth.canonical_request(request))
    auth._inject_signature_to_request(request, auth.signature(to_sign, request))
    assert ours["Authorization"] == request.headers["Authorization"]


@pytest.fixture
def aws(tmp_path, monkeypatch):
    """No keys or endpoint in the environment; gives a function that writes the config file."""
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "ENDPOINT_URL"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return (tmp_path / "config").write_text


@pytest.mark.parametrize(
    ("config", "variables"),
    [
        ("[default]\nregion=eu-west-1", {}),
        ("[default]\nregion=eu-west-1", {"AWS_DEFAULT_REGION": "cn-north-1"}),
        ("[profile p]\nregion=us-gov-west-1\ns3=\n addressing_style=path", {"AWS_PROFILE": "p"}),
        ("[default]\nendpoint_url=http://a.test:81/base/", {}),
        ("[default]\nendpoint_url=https://a.test\ns3=\n addressing_style=virtual", {}),
        ("[default]\nservices=s\n[services s]\ns3=\n endpoint_url=http://b.test", {}),
        ("[default]\nendpoint_url=http://a.test", {"AWS_ENDPOINT_URL": "http://c.test"}),
        ("", {"AWS_ENDPOINT_URL": "http://c.test", "AWS_ENDPOINT_URL_S3": "http://[::1]:5"}),
        (
            "[default]\nregion=eu-west-1\nignore_configured_endpoint_urls=true",
            {"AWS_ENDPOINT_URL": "http://c.test"},
        ),
    ],
)
def test_addresses_agree_with_botocore(aws, monkeypatch, config, variables):
    """botocore only builds the URL here; nothing is sent."""
    aws(config)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)
    client = botocore.session.Session().create_client("s3", config=unsigned)
    built = []

    def stop(request, **_):
        built.append(request.url)
        raise InterruptedError

    client.meta.events.register("request-created", stop)
    settings = resolve({})
    for bucket in ("plain", "with.dots", "Old_Style"):
        with pytest.raises(InterruptedError):
            client.get_object(Bucket=bucket, Key="k")
        place, path = settings.address(bucket, settings.region)
        assert f"{place.scheme}://{place.authority}{path}/k" == built.pop()
        assert settings.is_fast(bucket)


def test_what_selects_s3fs(monkeypatch):
    for options in [
        {"client": "s3fs"},
        {"version_aware": True},
        {"config_kwargs": {"proxies": {}}},
        {"config_kwargs": {"signature_version": "s3"}},
        {"config_kwargs": {"s3": {"use_accelerate_endpoint": True}}},
    ]:
        assert not resolve(options).is_fast("b")
    point = "arn:aws:s3:us-east-1:123456789012:accesspoint/p"
    assert split_url(f"s3://{point}/a/b") == (point, "a/b")
    assert split_url(f"s3://{point}") == (point, "")
    assert not any(map(resolve({}).is_fast, [point, "b--usw2-az1--x-s3"]))
    assert resolve({"config_kwargs": {"max_pool_connections": 5}}).is_fast("b")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    assert not resolve({}).is_fast("b")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert resolve({}).is_fast("b")


@on_loop
async def test_a_proxy_is_used(monkeypatch):
    async with Scripted(lambda r: reply(200, b"ok" * (r.method == "GET"), length=2)) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        async with opened() as storage:
            assert await fetch(storage, "s3://b/k") == b"ok"
            assert await fetch(storage, "http://127.0.0.1:9/w") == b"ok"
    assert {r.target for r in proxy.requests} == {"http://127.0.0.1:9/b/k", "http://127.0.0.1:9/w"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no AWS credentials were found"),
        ({"client": "s3fs"}, "no AWS credentials were found"),
        ({"key": "k"}, "both 'key' and 'secret'"),
        ({"key": "k\n", "secret": "s"}, "line break"),
        ({"profile": "typo"}, "no AWS profile 'typo'"),
        ({"endpoint_url": "host:9000"}, "got 'host:9000'"),
        ({"client": "boto"}, "can only be 's3fs'"),
        ({"regoin": "x"}, "regoin"),
    ],
)
@on_loop
async def test_bad_settings_say_what_to_do(aws, options, message):
    async with opened({"endpoint_url": "http://127.0.0.1:9"} | options) as storage:
        assert message in str(await refusal(storage, "s3://b/k"))


@on_loop
async def test_anonymous_and_requester_pays():
    async with Scripted(lambda _: reply(200, b"ok")) as server:
        for options in ({"anon": True}, {"requester_pays": True}):
            async with opened({"endpoint_url": server.url} | options) as storage:
                await fetch(storage, "s3://b/k")
    anonymous, paying = (request.headers for request in server.requests)
    assert "authorization" not in anonymous
    assert paying["x-amz-request-payer"] == "requester"


@pytest.fixture
def issued(aws, tmp_path):
    """A credential process that gives key1, key2, ... and counts its runs."""
    runs, script = tmp_path / "runs", tmp_path / "issue.sh"
    keys = {"Version": 1, "AccessKeyId": "key%s", "SecretAccessKey": "s", "SessionToken": "t"}
    script.write_text(f"printf x >> {runs}; printf '{json.dumps(keys)}' $(wc -c < {runs})")
    aws(f"[default]\ncredential_process=sh {script}")
    return lambda: len(runs.read_text())


@pytest.mark.parametrize("client", [None, "s3fs"])
@on_loop
async def test_expired_credentials_are_refreshed_once(issued, client):
    def answer(request):
        good = f"Credential={valid}/" in request.headers["authorization"]
        return reply(200, b"ok") if good else s3_error(400, "ExpiredToken")

    async with Scripted(answer) as server:
        async with opened({"endpoint_url": server.url, "client": client}) as storage:
            for runs in (1, 2):
                valid = f"key{runs}"
                got = await asyncio.gather(*(fetch(storage, "s3://b/k") for _ in range(30)))
                assert (set(got), issued()) == ({b"ok"}, runs)
        fixed = {"endpoint_url": server.url, "client": client, "key": "old", "secret": "s"}
        async with opened(fixed) as storage:
            assert "have expired" in str(await refusal(storage, "s3://b/k"))


@on_loop
async def test_keys_with_a_line_break_are_never_sent(aws, tmp_path):
    keys = {"Version": 1, "AccessKeyId": "dummy\nkey", "SecretAccessKey": "s"}
    (tmp_path / "keys").write_text(json.dumps(keys))
    aws(f"[default]\ncredential_process=cat {tmp_path / 'keys'}")
    server = Scripted(lambda _: reply(200, b"ok"))
    async with server, opened({"endpoint_url": server.url}) as storage:
        for _ in range(2):
            assert "line break" in str(await refusal(storage, "s3://b/k"))
    assert not server.requests


@on_loop
async def test_credentials_are_renewed_in_the_background(issued, monkeypatch):
    asked, ask = [], credentials._ask_botocore
    monkeypatch.setattr("asyncload._storage.context._RENEW_SECONDS", -1)
    monkeypatch.setattr(credentials, "_ask_botocore", lambda c: asked.append(c) or ask(c))
    server = Scripted(lambda _: reply(200, b"ok"))
    async with server, opened({"endpoint_url": server.url}) as storage:
        await fetch(storage, "s3://b/k")
        await fetch(storage, "s3://b/k")
        await until(lambda: len(asked) == 2)
    assert issued() == 1  # botocore saw no need to run the process again


@pytest.mark.parametrize(
    "wrong",
    [
        s3_error(301, "PermanentRedirect", x_amz_bucket_region="eu-west-2"),
        reply(400, b"<Code>AuthorizationHeaderMalformed</Code><Region>eu-west-2</Region>"),
    ],
    ids=["header", "body"],
)
@on_loop
async def test_the_region_is_learnt_once(wrong):
    server = Scripted(lambda r: reply(200, b"ok") if "/eu-west-2/" in str(r.headers) else wrong)
    async with server, opened({"endpoint_url": server.url}) as storage:
        assert [await fetch(storage, "s3://b/k") for _ in range(3)] == [b"ok"] * 3
    assert len(server.requests) == 4


@pytest.mark.parametrize(
    "wrong", [s3_error(400, "IllegalLocationConstraintException"), reply(400), reply(301)]
)
@on_loop
async def test_the_bucket_is_asked_once_for_a_region_that_the_error_does_not_name(wrong):
    def answer(request):
        if (request.method, request.target) == ("HEAD", "/b"):
            return reply(403, x_amz_bucket_region="me-south-1")
        return reply(200, b"ok") if "/me-south-1/" in str(request.headers) else wrong

    async with Scripted(answer) as server, opened({"endpoint_url": server.url}) as storage:
        assert await asyncio.gather(*(fetch(storage, "s3://b/k") for _ in range(9))) == [b"ok"] * 9
    assert [request.method for request in server.requests].count("HEAD") == 1


@on_loop
async def test_identity_holds_the_endpoint_and_ignores_signatures():
    async with opened({"endpoint_url": "http://a.test"}) as a, opened() as b:
        assert a.identity("s3://b/k") != b.identity("s3://b/k")
        signed = "https://h.test/f?versionId=1&X-Amz-Date={0}&X-Amz-Signature={0}".format
        assert a.identity(signed(1)) == a.identity(signed(2))
        assert a.identity("https://h.test/f?id=1") != a.identity("https://h.test/f?id=2")


def test_the_fast_path_imports_no_heavy_library(s3):
    program = (
        "import sys; from asyncload._storage import sync\n"
        f"assert sync.read_bytes({s3.put('a', b'ok')!r}, {s3.storage_options!r}) == b'ok'\n"
        "assert not {'botocore', 'fsspec', 'aiohttp', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.minio
@on_loop
async def test_minio_checks_our_credentials(minio):
    url = minio.put("a", b"ok")
    for change, message in [
        ({"secret": "wrong"}, "secret key is wrong"),
        ({"key": "wrong"}, "does not know this access key"),
        ({"anon": True}, "AccessDenied"),
    ]:
        async with opened(minio.storage_options | change) as storage:
            assert message in str(await refusal(storage, url))
    async with opened(minio.storage_options) as storage:
        assert "no such bucket" in str(await refusal(storage, "s3://no-such-bucket/a"))
        signed = minio.client.generate_presigned_url(
            "get_object", {"Bucket": minio.bucket, "Key": "a"}
        )
        assert await fetch(storage, signed) == b"ok"
        assert (await storage.stat(signed))[1:] == (await storage.stat(url))[1:]


@pytest.mark.minio
@on_loop
async def test_minio_restarts_under_a_reader(minio):
    data = noise(40 << 20)
    url, marker = minio.put("long", data), minio.put("folder/", b"")
    async with opened(minio.storage_options, timeout=120) as storage:
        assert [info.url for info in await listed(storage, marker[:-7])] == [url]
        minio.stop()
        reading = asyncio.ensure_future(fetch(storage, url))
        await until(lambda: storage.counters.retries)
        await asyncio.to_thread(minio.start)
        assert await reading == data


@pytest.mark.minio
def test_writing_to_minio(minio):
    url = f"s3://{minio.bucket}/saved"
    sync.write_bytes(url, b"index", minio.storage_options)
    assert sync.read_bytes(url, minio.storage_options) == b"index"
