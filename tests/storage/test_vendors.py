"""Cloud Storage, Azure Blob and the Hub: what reads and listings cost, and what can go wrong."""

import asyncio
import gzip
import sys
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import fsspec
import pytest

import asyncload
from asyncload._cache import layout
from asyncload._storage import azure as azure_backend
from asyncload._storage import hub as hub_backend
from asyncload._storage import sync, vendor
from asyncload._storage.base import Read, StorageError
from asyncload._storage.fsspec_backend import FsspecBackend
from asyncload._storage.versions import same_version
from tests.storage.helpers import fetch, listed, noise, on_loop, opened, refusal
from tests.support.scripted import reply
from tests.support.servers import AZURE_ACCOUNT, AZURE_KEY, azure_options
from tests.support.stand_ins import ranged

DATA = noise(5000)


@pytest.fixture(params=["gcs", "hub", pytest.param("azure", marks=pytest.mark.slow)])
def store(request):
    return request.getfixturevalue(request.param)


def total(store):
    return sum(store.counts.values())


@pytest.mark.slow
def test_100_files_cost_one_request_each_and_then_none(store, tmp_path):
    files = {store.put(f"train/{n % 4}/{n:03}.bin", noise(2000, n)): n for n in range(100)}
    wanted = [noise(2000, files[url]) for url in sorted(files)]
    options = {"batch_size": None, "shuffle": False, "num_workers": 0, "cache_dir": tmp_path}
    for cached in (False, True):
        store.reset()
        source = asyncload.files(store.root + "train", storage_options=store.storage_options)
        listing = total(store)
        with asyncload.AsyncDataset(source, bytes, **options) as train:
            assert list(train) == wanted
            counted = train.stats().requests
        assert counted == total(store) - listing
        if cached:
            assert counted == 0
        elif store.root.startswith("hf"):
            assert store.counts["api"] <= 10 and store.counts["resolve"] == 100
        else:
            assert total(store) <= 110


@on_loop
async def test_200_reads_are_in_flight_at_once_and_each_is_one_request(store):
    url = store.put("a", DATA)
    async with opened(store.storage_options) as storage:
        version = (await storage.stat(url)).version
        before, counted = total(store), storage.counters.requests
        store.hold_until(200)
        reads = [fetch(storage, url, at, 10, if_match=version) for at in range(200)]
        assert await asyncio.gather(*reads) == [DATA[at : at + 10] for at in range(200)]
        assert total(store) - before - store.counts["resolve"] == 200
        assert storage.counters.requests - counted == total(store) - before
        assert storage.counters.retries == 0


@on_loop
async def test_what_the_release_knew_a_file_by_still_names_it(store, tmp_path):
    """The release read these stores through fsspec, and put its identities and versions on disk."""
    url = store.put("a", DATA)
    async with opened(store.storage_options) as storage:
        released = FsspecBackend(storage._context, store.storage_options)
        old = (await released.stat(url)).version
        await released.close()
        assert storage.identity(url) == released.identity(url)
        assert layout.matches((await storage.stat(url)).version, old)
        assert await fetch(storage, url, 5, 5, if_match=old) == DATA[5:10]
        unchanged = Read(url)
        unchanged.if_none_match = old
        await storage.read(unchanged)
        assert unchanged.buffer is None and same_version(unchanged.version, old)


@pytest.mark.parametrize("store", ["gcs", "hub"], indirect=True)
@pytest.mark.parametrize(
    "fault",
    [reply(404), reply(200, b'{"items": [{}]}'), reply(200, b"<p>")],
    ids=["404", "no names", "not JSON"],
)
@on_loop
async def test_a_listing_streams_and_a_bad_page_is_an_error(store, fault):
    store.page, urls = 4, [store.put(f"d/{n:02}", b"x") for n in range(20)]
    async with opened(store.storage_options, timeout=1) as storage:
        assert [info.url for info in await listed(storage, store.root + "d")] == urls
        store.fault = lambda _, request: request.target.count("=12") and fault
        found = []
        with pytest.raises(StorageError):
            async for page in storage.list(store.root + "d", recursive=True):
                found += page
        assert len(found) == 12


@pytest.mark.parametrize("client", [{}, {"block_size": 2**20}], ids=["built-in", "fsspec"])
@on_loop
async def test_a_gzip_encoded_object(gcs, client):
    stored = gzip.compress(bytes(range(256)) * 50)
    url = gcs.put("a", stored, contentEncoding="gzip")
    data = gzip.decompress(stored) if client else stored
    async with opened(gcs.storage_options | client) as storage:
        assert await fetch(storage, url, size=len(stored)) == data
        assert await fetch(storage, url, 20, 30) == data[20:50]
        assert storage.counters.retries == 0


@on_loop
async def test_google_credentials_are_renewed_by_their_library(gcs, monkeypatch):
    from google.oauth2.credentials import Credentials

    monkeypatch.setattr("asyncload._storage.context._RENEW_SECONDS", 0)
    url, gcs.token = gcs.put("a", DATA), "first"
    secrets = dict.fromkeys(["refresh_token", "client_id", "client_secret"], "dummy")
    credentials = Credentials(None, token_uri=f"{gcs.url}/token", **secrets)
    options = {"endpoint_url": gcs.url, "token": credentials, "requester_pays": "payer"}
    async with opened(options) as storage:
        assert await asyncio.gather(*(fetch(storage, url) for _ in range(9))) == [DATA] * 9
        assert gcs.counts["token"] == 1
        assert all("userProject=payer" in r.target for kind, r in gcs.seen if kind == "object")
        monkeypatch.setattr("asyncload._storage.context._TRUST_SECONDS", -1)
        gcs.token, credentials.expiry = "second", datetime(2000, 1, 1)
        assert await fetch(storage, url) == DATA
    async with opened(gcs.storage_options) as storage:
        assert "GOOGLE_APPLICATION_CREDENTIALS" in str(await refusal(storage, url))


@on_loop
async def test_a_refused_token_is_looked_up_again(hub, monkeypatch):
    monkeypatch.setattr(vendor, "_REBUILD_SECONDS", 0)
    monkeypatch.setenv("HF_TOKEN", "dummy-old")
    url = hub.put("a", DATA)
    async with opened({"endpoint": hub.url}) as storage:
        error = await refusal(storage, url)
        assert error.kind == "denied" and "HF_TOKEN" in str(error) and "dummy" not in str(error)
        monkeypatch.setenv("HF_TOKEN", "dummy-token")
        assert await fetch(storage, url) == DATA


@pytest.mark.parametrize(
    ("url", "package"),
    [
        ("gs://b/k", "gcsfs"),
        ("az://b/k", "adlfs"),
        ("hf://a/b/k", "huggingface_hub"),
        ("s3://b/k", "s3fs"),
    ],
)
def test_a_missing_library_is_named(url, package, monkeypatch, register):
    monkeypatch.setitem(sys.modules, package, None)
    sys.modules["fsspec.registry"]._registry.pop(url[:2], None)
    with pytest.raises(StorageError, match=package):
        sync.read_bytes(url, {"client": "s3fs"} if package == "s3fs" else None)
    with pytest.raises(asyncload.AsyncloadError, match=package):
        sync.write_bytes(url, b"")


@on_loop
async def test_40_rows_of_a_hub_file_cost_one_resolve(hub):
    data = noise(20_000_000)
    url, starts = hub.put("rows.bin", data), range(0, len(data), 500_000)
    async with opened(hub.storage_options) as storage:
        for resolves in (1, 2):
            rows = await asyncio.gather(*(fetch(storage, url, at, 4096) for at in starts))
            assert rows == [data[at : at + 4096] for at in starts]
            assert (hub.counts["resolve"], hub.counts["api"]) == (resolves, 2)
            assert hub.sent < 200_000 * resolves
            hub.signature = "second"  # the first has expired
    assert not any("authorization" in r.headers for kind, r in hub.seen if kind == "object")


@on_loop
async def test_no_range_is_sent_to_resolve_since_the_url_would_be_signed_for_it(hub):
    url, hub.signs_ranges = hub.put("a", DATA), True
    async with opened(hub.storage_options) as storage:
        rows = await asyncio.gather(*(fetch(storage, url, at, 9) for at in range(40)))
        assert rows == [DATA[at : at + 9] for at in range(40)]
    [resolve] = [request for kind, request in hub.seen if kind == "resolve"]
    assert "range" not in resolve.headers and hub.counts["object"] == 40


@on_loop
async def test_a_mirror_of_the_hub_may_serve_files_itself_but_not_cut_short(hub):
    url, cuts = hub.put("a", DATA), [100]
    hub.fault = lambda kind, r: (
        kind == "resolve" and ranged(r, DATA[: cuts.pop() if cuts else None])
    )
    async with opened(hub.storage_options) as storage:
        assert await fetch(storage, url) == DATA
        assert [await fetch(storage, url, at, 9) for at in (9, 90)] == [DATA[9:18], DATA[90:99]]


@pytest.mark.parametrize("client", [{}, {"block_size": 2**20}], ids=["built-in", "fsspec"])
@on_loop
async def test_an_object_that_is_appended_to_gets_a_new_version(gcs, client):
    url = gcs.put("a", DATA, storageClass="RAPID")
    async with opened(gcs.storage_options | client) as storage:
        [info] = await listed(storage, gcs.root)
        assert await fetch(storage, url, 0, 9, if_match=info.version) == DATA[:9]
        gcs.objects["a"] = DATA * 2, gcs.objects["a"][1] | {"size": str(2 * len(DATA))}
        assert (await refusal(storage, url, 0, 9, if_match=info.version)).kind == "changed"
        read = Read(url, size=info.size, listed=info.version)
        read.if_none_match = info.version
        await storage.read(read)
        assert read.buffer.view == DATA * 2
        assert read.version == (await storage.stat(url)).version != info.version


@pytest.mark.parametrize(
    ("url", "setting", "value"),
    [
        ("az://box/a", "connection_string", "AccountName={};AccountKey={}"),
        ("az://box/a", "connection_string", "BlobEndpoint=http://{}.test;SharedAccessSignature={}"),
        ("az://box/a", "account_host", "{}.test"),
        ("abfs://box/a", "AZURE_STORAGE_CONNECTION_STRING", "AccountKey={1};AccountName={0}"),
        ("az://box/a", "AZURE_STORAGE_ACCOUNT_NAME", "{}"),
        ("az://box/a", "conf:account_name", "{}"),
        ("zip://a::az://box/a.zip", "nested:account_name", "{}"),
        ("zip://a::s3://box/a.zip", "AWS_ENDPOINT_URL", "http://{}.test"),
        ("gs://box/a", "STORAGE_EMULATOR_HOST", "http://{}.test"),
    ],
)
@on_loop
async def test_accounts_share_no_cache_keys_however_they_are_chosen(
    monkeypatch, url, setting, value
):
    async def identity(account, secret):
        where, _, name = setting.rpartition(":")
        options = {name: value.format(account, secret)}
        if name.isupper():
            monkeypatch.setenv(name, options.pop(name))
        elif where == "conf":
            monkeypatch.setitem(fsspec.config.conf, "az", {name: options.pop(name)})
        async with opened({"az": options} if where == "nested" else options) as storage:
            return storage.identity(url)

    first = await identity("one", "s3cret")
    assert first == await identity("one", "renewed") != await identity("two", "s3cret")
    assert "s3cret" not in first


@on_loop
async def test_a_run_reads_one_commit_of_the_hub(hub):
    url, other, first = hub.put("a", DATA), hub.put("b", b"old"), hub.head
    async with opened(hub.storage_options) as storage:
        version = (await storage.stat(url)).version
        hub.put("a", DATA[::-1])
        hub.put("b", b"new")
        assert await fetch(storage, url, 0, 9, if_match=version) == DATA[:9]
        assert await fetch(storage, other) == b"old"
    async with opened(hub.storage_options) as storage:
        assert (await refusal(storage, url, 0, 9, if_match=version)).kind == "changed"
        for revision in ("main", "refs/convert/parquet", "refs%2Fconvert%2Fparquet", first):
            data = await fetch(storage, f"hf://datasets/me/data@{revision}/b")
            assert data == (b"old" if revision == first else b"new")
        assert "RevisionNotFound" in str(await refusal(storage, "hf://datasets/me/data@no/b"))


@on_loop
async def test_fsspecs_hub_client_gives_no_new_bytes_under_an_old_version(hub):
    url = hub.put("a", DATA)
    async with opened(hub.storage_options | {"block_size": 5 << 20}) as storage:
        [info] = await listed(storage, hub.root)
        hub.fault = lambda kind, _: kind == "resolve" and hub.counts[kind] == 1 and reply(429)
        assert await fetch(storage, url, 0, 9, if_match=info.version) == DATA[:9]
        assert all(r.headers["range"] == "bytes=0-8" for kind, r in hub.seen if kind == "object")
        hub.put("a", DATA[::-1])
        assert (await refusal(storage, url, 0, 9, if_match=info.version)).kind == "changed"


@on_loop
async def test_a_hub_folder_is_listed_once_and_many_are_listed_together(hub, monkeypatch):
    monkeypatch.setattr(hub_backend, "MAX_SINGLE_FOLDERS", 2)
    hub.page, urls = 5, [hub.put(f"d/{n}", b"x") for n in range(100)]
    async with opened(hub.storage_options) as storage:
        await asyncio.gather(*(fetch(storage, url) for url in urls[:16]))
        assert len(await listed(storage, hub.root + "d", recursive=False)) == 100
        assert hub.counts["api"] == 1 + 20
    hub.page, urls = 1000, [hub.put(f"class{n}/a", b"x") for n in range(50)]
    hub.reset()
    async with opened(hub.storage_options) as storage:
        assert await asyncio.gather(*(fetch(storage, url) for url in urls)) == [b"x"] * 50
        assert hub.counts["api"] == 1 + 2 + 1


@pytest.mark.parametrize("limited", ["api", "resolve"])
@on_loop
async def test_a_rate_limit_is_waited_out_even_beyond_the_timeout(hub, limited):
    url, waits = hub.put("a", DATA), []
    limit = reply(429, RateLimit=f'"{limited}";r=0;t=280')
    hub.fault = lambda kind, _: kind == limited and sum(waits) < 280 and limit
    async with opened(hub.storage_options, timeout=100) as storage:
        context, clock = storage._context, storage._context.now

        async def sleep(seconds):
            waits.append(seconds)

        context.sleep, context.now = sleep, lambda: clock() + sum(waits)
        assert await fetch(storage, url) == DATA
        assert (waits, storage.counters.throttled) == ([280], 1)


@on_loop
async def test_a_link_to_another_origin_gets_no_token(hub):
    hub.page, hub.url, home = 1, hub.other_url, hub.url
    hub.put("a", b"x")
    hub.put("b", b"x")
    async with opened({"endpoint": home, "token": "dummy-token"}) as storage:
        with pytest.raises(StorageError, match="access denied"):
            await listed(storage, hub.root)
    assert "authorization" not in hub.seen[-1][1].headers


@pytest.mark.slow
@on_loop
async def test_ways_to_name_and_authorise_an_azure_blob(azure):
    from azure.storage.blob import generate_container_sas

    url, box = azure.put("d/a b", DATA), azure.bucket
    expiry = datetime.now(UTC) + timedelta(hours=1)
    sas = generate_container_sas(AZURE_ACCOUNT, box, AZURE_KEY, permission="rl", expiry=expiry)
    host = f"{AZURE_ACCOUNT}.dfs.core.windows.net"  # the connection string overrides it
    for secret in (f"AccountKey={AZURE_KEY}", f"SharedAccessSignature={sas}"):
        async with opened(azure_options(azure.port, secret)) as storage:
            for root in (f"az://{box}/", f"abfss://{box}@{host}/", f"abfs://{host}/{box}/"):
                assert [info.url for info in await listed(storage, root)] == [root + "d/a b"]
                assert await fetch(storage, root + "d/a b", 1, 2) == DATA[1:3]
    async with opened(azure_options(azure.port, "AccountKey=d3Jvbmc=")) as storage:
        error = await refusal(storage, url)
        assert error.kind == "denied" and "d3Jvbmc" not in str(error)


@pytest.mark.slow
@on_loop
async def test_azure_folders_pages_and_encodings(azure, monkeypatch):
    from azure.storage.blob import ContentSettings

    encode = azure_backend.encode_query
    monkeypatch.setattr(azure_backend, "encode_query", lambda q: encode(q | {"maxresults": "3"}))
    azure.put("d", b"", metadata={"hdi_isfolder": "true"})
    urls = sorted(
        azure.put(f"d/{name}/{n}", b"x") for name in ("c", "c 2", "c-w") for n in range(5)
    )
    stored = gzip.compress(bytes(9000))
    zipped = azure.put("z", stored, content_settings=ContentSettings(content_encoding="gzip"))
    async with opened(azure.storage_options) as storage:
        assert [info.url for info in await listed(storage, azure.root)] == [*urls, zipped]
        assert "it is a folder" in str(await refusal(storage, azure.root + "d"))
        assert await fetch(storage, zipped) == stored
    found = asyncload.files(azure.root + "d", storage_options=azure.storage_options)
    assert [file.url for file in found] == urls


@pytest.mark.parametrize("is_async", [True, False])
@on_loop
async def test_an_azure_token_is_asked_for_until_one_lasts(is_async):
    from azure.core.credentials import AccessToken
    from azure.storage.blob.aio import BlobServiceClient
    from fsspec.asyn import get_loop

    tokens = iter([AccessToken("brief", 0), AccessToken("lasting", 2**40)])

    async def get_async(scope):
        return next(tokens)

    credential = SimpleNamespace(get_token=get_async if is_async else lambda _: next(tokens))
    client = BlobServiceClient("https://127.0.0.1:9/account", credential)
    fs = SimpleNamespace(service_client=client, loop=get_loop())
    async with opened() as storage:
        backend = azure_backend.AzureBackend(storage._context, None, {})
        sent = [backend._ask(fs).headers.split()[-1] for _ in range(3)]
    assert sent == ["brief", "lasting", "lasting"]
