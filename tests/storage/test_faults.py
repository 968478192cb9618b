"""Servers that fail, lie or go quiet."""

import asyncio
import contextlib
import errno
import socket
import traceback
from unittest import mock

import pytest
import trustme

import asyncload
from asyncload._storage import base
from asyncload._storage.base import Read, StorageError
from asyncload._storage.http import origin, pool
from tests.storage.helpers import Blocks, fetch, listed, noise, on_loop, opened, refusal, until
from tests.support.s3 import LabS3
from tests.support.scripted import Scripted, reply, s3_error, serve_object

DATA = noise(200_000)
clients = pytest.mark.parametrize("client", [None, "s3fs"])


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("asyncload._storage.http.client.PARTS_ABOVE", 50_000)
    monkeypatch.setattr("asyncload._storage.http.client.PART_BYTES", 30_000)
    monkeypatch.setattr("asyncload._storage.http.client.FIRST_PART_BYTES", 10_000)


@clients
@on_loop
async def test_mixed_faults_change_no_byte(s3, client):
    url, blocks = s3.put("a", DATA), Blocks()
    s3.set(throttle_rate=0.08, reset_rate=0.08, cut_rate=0.08, garbage_rate=0.08)
    async with opened(s3.storage_options | {"client": client}) as storage:
        got = await asyncio.gather(*(fetch(storage, url, at, allocate=blocks) for at in range(100)))
        assert got == [DATA[at:] for at in range(100)]
        assert blocks.alive == 100
        stats = s3.stats()
        assert all(stats[fault] for fault in ("throttle", "reset", "cut", "garbage"))
        assert 0 < storage.counters.throttled <= stats["throttle"]
        assert [info.url for info in await listed(storage, "s3://data")] == [url]


@clients
@pytest.mark.parametrize("fault", ["hang", "trickle", "throttle", "cut"])
@on_loop
async def test_a_lasting_fault_is_retried_and_then_reported(s3, fault, client):
    url = s3.put("a", DATA)
    s3.set(**{f"{fault}_rate": 1})
    async with opened(s3.storage_options | {"client": client}, timeout=0.8) as storage:
        error = await refusal(storage, url)
        assert error.kind == "unavailable"
        assert "s3://data/a: no progress in 0.8 s" in str(error)
        assert storage.counters.retries


@pytest.mark.parametrize("first", [None, reply(200, DATA[:5], length=len(DATA))])
@on_loop
async def test_a_silent_attempt_is_replaced(first):
    answers = iter([first])
    async with Scripted(lambda _: next(answers, reply(200, DATA))) as server:
        async with opened(timeout=4) as storage:
            assert await fetch(storage, server.url) == DATA
        assert server.connections >= 2


@on_loop
async def test_a_slow_steady_body_may_outlast_the_timeout():
    async def slowly(request):
        request.writer.write(reply(length=30 * len(DATA)))
        for _ in range(30):
            request.writer.write(DATA)
            await asyncio.sleep(0.05)

    async with Scripted(slowly) as server, opened(timeout=1.2) as storage:
        assert await fetch(storage, server.url) == 30 * DATA


CHUNKED = reply(length=False, Transfer_Encoding="chunked")
BAD_REPLIES = {
    "not HTTP": b"SSH-2.0-OpenSSH\r\n",
    "endless headers": b"HTTP/1.1 200 OK\r\n" + b"X: y\r\n" * 20_000,
    "endless interim replies": b"HTTP/1.1 100 Continue\r\n\r\n" * 20_000,
    "negative length": reply(length=-5),
    "two lengths": b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\nContent-Length: 8\r\n\r\nwrongwron",
    "longer than stated": reply(200, b"wrong and more", length=9),
    "bad chunk": CHUNKED + b"zz\r\nwrong\r\n",
    "unknown coding": reply(200, b"wrongwron", length=False, Transfer_Encoding="gzip"),
    "no Content-Range": reply(206, b"wron"),
    "a later range": reply(206, b"wron", Content_Range="bytes 3-6/9"),
    "an earlier range": reply(206, b"w", Content_Range="bytes 0-0/9"),
    "range and length differ": reply(206, b"wrong", Content_Range="bytes 2-5/9"),
    "half of the range": reply(206, b"wr", Content_Range="bytes 2-3/9"),
    "huge error": reply(500, bytes(1_000_000)),
}


@pytest.mark.parametrize("bad", BAD_REPLIES)
@on_loop
async def test_a_malformed_reply_is_never_delivered(bad):
    answers, blocks = iter([BAD_REPLIES[bad]]), Blocks()
    server = Scripted(lambda request: next(answers, None) or serve_object(request, b"012345678"))
    async with server, opened() as storage:
        assert await fetch(storage, server.url, 2, 4, allocate=blocks) == b"2345"
        assert (storage.counters.retries, blocks.alive) == (1, 1)


@pytest.mark.parametrize(
    "answer",
    [
        reply(200, b"012345678"),
        reply(200, b"012345678", length=False),
        CHUNKED + b"3\r\n012\r\n6;x=y\r\n345678\r\n0\r\nTrailer: z\r\n\r\n",
        b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + reply(200, b"012345678"),
        b"HTTP/1.0 200 OK\r\ncontent-length:9\r\n\r\n012345678",
    ],
    ids=["length", "until close", "chunked", "interim", "HTTP/1.0"],
)
@pytest.mark.parametrize("step", [1, 1000])
@on_loop
async def test_every_framing_from_a_server_that_ignores_range(answer, step):
    async def send(request):
        for at in range(0, len(answer), step):
            if not request.writer.is_closing():
                request.writer.write(answer[at : at + step])
            await asyncio.sleep(0)
        if b"ength:" not in answer and b"chunked" not in answer:
            request.writer.close()

    async with Scripted(send) as server, opened() as storage:
        assert await fetch(storage, server.url) == b"012345678"
        assert await fetch(storage, server.url, 2, 4) == b"2345"
        assert await fetch(storage, server.url, 7) == b"78"
        assert (await refusal(storage, server.url, 7, 3)).kind == "range"
        assert (await refusal(storage, server.url, 10)).kind == "range"


@clients
@on_loop
async def test_a_long_read_from_a_server_that_ignores_range(s3, small_parts, client):
    url = s3.put("a", DATA)
    s3.set(ignore_range=1)
    async with opened(s3.storage_options | {"client": client}) as storage:
        assert await fetch(storage, url) == await fetch(storage, url, size=len(DATA)) == DATA
        assert await fetch(storage, url, 140_000, 55_000) == DATA[140_000:195_000]


@on_loop
async def test_an_impossible_length_is_refused_before_allocating():
    async with Scripted(lambda _: reply(length=2**60)) as server, opened() as storage:
        assert "do not fit in memory" in str(await refusal(storage, server.url))


@pytest.mark.parametrize("honours_if_match", [True, False])
@on_loop
async def test_an_object_replaced_between_parts(small_parts, honours_if_match):
    newer = noise(150_000, seed=1)

    def answer(request):
        if not honours_if_match:
            request.headers.pop("if-match", None)
        if len(server.requests) <= 2:
            return serve_object(request, DATA)
        return serve_object(request, newer, "v2")

    async with Scripted(answer) as server, opened() as storage:
        assert (await refusal(storage, server.url, 0, 100_000, if_match="v1")).kind == "changed"
    async with Scripted(answer) as server, opened() as storage:
        read = Read(server.url, size=len(DATA), allocate=(blocks := Blocks()))
        await storage.read(read)
        assert (read.buffer.view, read.version, blocks.alive) == (newer, "v2", 1)


@on_loop
async def test_a_short_part_is_not_made_up_with_what_follows_it(small_parts):
    short = {"ETag": '"v1"', "Content_Range": f"bytes 10000-10000/{len(DATA)}"}
    faults = {"bytes=10000-29999": reply(206, length=1, **short)}

    async def answer(request):
        if head := faults.pop(request.headers["range"], None):
            request.writer.write(head)
            await asyncio.sleep(0.05)
            return bytes(20_000)
        return serve_object(request, DATA)

    async with Scripted(answer) as server, opened() as storage:
        assert await fetch(storage, server.url, size=len(DATA)) == DATA
    assert not faults


@pytest.mark.parametrize("etag", [{}, {"ETag": 'W/"weak"'}])
@pytest.mark.parametrize("total", [len(DATA), "*"])
@on_loop
async def test_no_parts_without_a_strong_version(small_parts, etag, total):
    def answer(request):
        if "range" in request.headers:
            return reply(206, DATA[:10_000], Content_Range=f"bytes 0-9999/{total}", **etag)
        return reply(200, DATA, Accept_Ranges="bytes", **etag)

    async with Scripted(answer) as server, opened() as storage:
        assert await fetch(storage, server.url, size=len(DATA)) == DATA


@on_loop
async def test_an_11_mb_object_is_one_request(s3):
    data = noise(11_000_000)
    async with opened(s3.storage_options) as storage:
        assert await fetch(storage, s3.put("a", data), size=len(data)) == data
    assert s3.stats()["get"] == 1


@on_loop
async def test_cancelling_closes_the_connection_and_frees_the_block():
    server = Scripted(lambda _: reply(200, DATA, length=2 * len(DATA)))
    async with server, opened() as storage:
        read = Read(server.url, allocate=(blocks := Blocks()))
        task = asyncio.ensure_future(storage.read(read))
        await until(lambda: read.received == len(DATA))
        server.requests[0].writer.write(DATA)
        task.cancel()
        await until(lambda: not server.open)
        assert (task.cancelled(), read.buffer, blocks.alive) == (True, None, 0)


@on_loop
async def test_connections_are_reused_until_the_server_closes_them():
    def answer(request):
        if len(server.requests) == 4:  # just as the request arrives
            return request.writer.close()
        return reply(200, b"ok")

    async with Scripted(answer) as server, opened() as storage:
        assert [await fetch(storage, server.url) for _ in range(2)] == [b"ok"] * 2
        assert server.connections == 1
        server.requests[0].writer.close()
        await until(lambda: not server.open)
        assert [await fetch(storage, server.url) for _ in range(2)] == [b"ok"] * 2
        assert server.connections == 3
        await until(lambda: storage._context.watchdog._timer is None)


@on_loop
async def test_the_connection_limit_covers_all_origins(s3):
    url = s3.put("a", b"ok")
    s3.set(latency_ms=2)
    async with (
        Scripted(lambda _: reply(200, b"ok")) as other,
        opened(s3.storage_options) as storage,
    ):
        storage.limit_connections(3)
        tasks = [asyncio.ensure_future(fetch(storage, u)) for u in [url, url, other.url] * 30]
        await tasks[0]
        for task in tasks[40:50]:
            task.cancel()
        assert set(await asyncio.gather(*tasks[:40], *tasks[50:])) == {b"ok"}
        assert len(storage._pool._open) <= 3
    assert s3.stats()["peak_in_flight"] <= 3


@on_loop
async def test_running_out_of_descriptors_is_retried(s3, monkeypatch):
    connect, failures = origin.Origin.connect, iter(range(30))

    async def short(self, connection):
        if next(failures, None) is not None:
            raise OSError(errno.EMFILE, "Too many open files")
        await connect(self, connection)

    monkeypatch.setattr(origin.Origin, "connect", short)
    url = s3.put("a", b"ok")
    async with opened(s3.storage_options) as storage:
        assert set(await asyncio.gather(*(fetch(storage, url) for _ in range(40)))) == {b"ok"}


@on_loop
async def test_one_lookup_and_a_dead_address_is_passed_over(s3, monkeypatch):
    lookups = []

    def resolve(host, port, **_):
        lookups.append(host)
        return [(socket.AF_INET, 1, 6, "", (ip, port)) for ip in ("127.0.0.2", "127.0.0.1")]

    s3.put("a", b"ok")
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    url = s3.url.replace("127.0.0.1", "storage.test") + "/data/a"
    async with opened() as storage:
        assert set(await asyncio.gather(*(fetch(storage, url) for _ in range(8)))) == {b"ok"}
    assert lookups == ["storage.test"]


@pytest.mark.parametrize("dead", [["::1", "::ffff:127.0.0.2"], ["127.0.0.2"]], ids=["IPv6", "IPv4"])
@on_loop
async def test_silent_addresses_of_one_family_do_not_hide_the_other(s3, monkeypatch, dead):
    """A connection to a dead address is imitated: no socket is made for it."""
    good, tried = "127.0.0.1" if ":" in dead[0] else "::ffff:127.0.0.1", []
    found = [(0, 1, 6, "", (ip, 80)) for ip in [*dead, good]]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    monkeypatch.setattr(origin, "_ADDRESS_SECONDS", 0)
    s3.put("a", b"ok")
    url = s3.url.replace("127.0.0.1", "storage.test") + "/data/a"

    async def connect(factory, address, port, **how):
        tried.append(address)
        if address in dead:
            await asyncio.Event().wait()
        return await loop.create_connection(factory, "127.0.0.1", port, **how)

    async with opened() as storage:
        loop = storage._context.loop
        storage._context.loop = mock.Mock(wraps=loop, create_connection=connect)
        for count in (4, 8):
            reads = [fetch(storage, url) for _ in range(count)]
            assert await asyncio.gather(*reads) == [b"ok"] * count
        assert storage.counters.retries == 0
        assert sum(address in dead for address in tried) <= len(dead)


@on_loop
async def test_a_cancelled_connect_does_not_lose_the_only_good_address(monkeypatch):
    """The connecting is a mock: no socket is made."""
    found = [(0, 1, 6, "", (ip, 80)) for ip in ("127.0.0.1", "::1")]
    probe = mock.Mock(), None
    outcomes = [probe, asyncio.CancelledError(), probe, None]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    async with opened() as storage:
        connect = mock.AsyncMock(side_effect=outcomes)
        storage._context.loop = mock.Mock(create_connection=connect)
        server = origin.Origin(storage._context, origin.Endpoint("http", "storage.test", 80), True)
        with pytest.raises(asyncio.CancelledError):
            await server.connect(mock.Mock())
        await server.connect(mock.Mock())
    assert [call.args[1] for call in connect.call_args_list] == ["127.0.0.1"] * 4


@on_loop
async def test_a_server_that_never_answered_is_reported_early(monkeypatch):
    monkeypatch.setattr(pool, "_FIRST_CONTACT_SECONDS", 0.1)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with opened(timeout=1000) as storage:
            error = await refusal(storage, f"http://127.0.0.1:{unused.getsockname()[1]}/a")
    assert error.kind == "unavailable"
    assert "cannot connect to 127.0.0.1" in str(error)


@clients
@on_loop
async def test_403_and_404_fail_at_once_and_read_differently(client):
    answers = {"/b/secret": s3_error(403, "AccessDenied"), "/b/gone": s3_error(404, "NoSuchKey")}
    async with Scripted(lambda request: answers[request.target]) as server:
        async with opened({"endpoint_url": server.url, "client": client}) as storage:
            denied, missing = [await refusal(storage, f"s3:/{path}") for path in answers]
        assert (denied.kind, missing.kind, len(server.requests)) == ("denied", "missing", 2)
        assert "access denied" in denied.reason
        assert "no such file" in missing.reason


@pytest.mark.parametrize("options", [{}, {"block_size": 0}], ids=["fast", "fsspec"])
@pytest.mark.parametrize("status", [400, 403, 404, 500, 302, None])
@on_loop
async def test_no_secret_reaches_an_error(status, options):
    def echo(request):
        if status is None:
            return f"junk {request.target}\r\n\r\n".encode()
        body = f"<Error><Message>{request.target} {request.headers}</Message></Error>"
        return reply(status, body.encode() * (request.method == "GET"), Location=request.target)

    secret = "hunter" + "2"
    async with Scripted(echo) as server:
        web = server.url.replace("//", f"//user:{secret}@") + f"/a?X-Amz-Signature={secret}"
        keys = {"endpoint_url": server.url, "key": "k", "secret": secret, "token": secret}
        async with opened(options or keys, timeout=0.3) as storage:
            for url in [web] if options else [web, "s3://b/a"]:
                error = await refusal(storage, url)
                told = "".join(traceback.format_exception(error))
                assert secret not in told + error.url + storage.identity(url)


@on_loop
async def test_redirects_carry_credentials_to_their_own_origin_only():
    async with Scripted(lambda request: serve_object(request, b"012345")) as other:
        hops = {"/a": "b c", "/b%20c": f"{other.url}/c?sig=1", "/bucket/k": f"{other.url}/c"}
        async with Scripted(lambda r: reply(307, Location=hops[r.target])) as home:
            options = {"headers": {"X-Api-Key": "k"}, "endpoint_url": home.url}
            async with opened(options) as storage:
                web = home.url.replace("//", "//me:pw@") + "/a"
                assert await fetch(storage, web, 1, 2) == b"12"
                assert await fetch(storage, "s3://bucket/k", 1, 2) == b"12"
    assert all("authorization" in request.headers for request in home.requests)
    assert home.requests[1].headers["x-api-key"] == "k"
    for request in other.requests:
        assert set(request.headers) == {"host", "range", "user-agent", "accept-encoding"}


@pytest.mark.parametrize("client", ["fsspec", "s3fs"])
@on_loop
async def test_other_clients_carry_no_token_to_another_origin(client):
    other = Scripted(lambda r: reply(200, b"ok" * (r.method == "GET"), length=2))
    home = Scripted(lambda _: reply(307, Location=f"{other.url}/c?sig=a%2Fb"))
    async with other, home:
        options = {"headers": {"X-Api-Key": "hush"}, "block_size": 0}
        if client == "s3fs":
            options = {"endpoint_url": home.url, "client": client}
            options |= {"key": "k", "secret": "s", "token": "hush"}
        async with opened(options) as storage:
            url = "s3://b/k" if client == "s3fs" else home.url + "/a"
            assert await fetch(storage, url) == b"ok"
            if client == "fsspec":
                assert storage.counters.requests == len(home.requests + other.requests)
    assert all("hush" in request.headers.values() for request in home.requests)
    assert not any("hush" in request.headers.values() for request in other.requests)


@pytest.mark.parametrize("options", [{}, {"block_size": 0}], ids=["built-in", "fsspec"])
@on_loop
async def test_a_presigned_url_passes_a_proxy_unchanged(monkeypatch, options):
    url = "http://127.0.0.1:9/a%2Fb%7E%3D?X-Amz-Credential=k%2F2026%2Fs3&X-Amz-Signature=a%2Bb%3D"
    async with Scripted(lambda r: reply(200, b"ok" * (r.method == "GET"), length=2)) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:pw@"))
        async with opened(options) as storage:
            assert await fetch(storage, url) == b"ok"
    assert {request.target for request in proxy.requests} == {url}
    assert proxy.requests[0].headers["proxy-authorization"] == "Basic bWU6cHc="


@on_loop
async def test_fsspecs_web_client_has_200_reads_in_flight():
    together = asyncio.Barrier(200)

    async def answer(request):
        if request.method == "GET":
            await together.wait()
        return reply(200, b"ok" * (request.method == "GET"), length=2)

    async with Scripted(answer) as server, opened({"block_size": 0}) as storage:
        assert set(await asyncio.gather(*(fetch(storage, server.url) for _ in range(200)))) == {
            b"ok"
        }
        assert storage.counters.retries == 0


@on_loop
async def test_https_through_a_proxys_tunnel(tmp_path, monkeypatch):
    authority, heads, relays = trustme.CA(), [], []
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def tunnel(reader, writer):
        relays.append(asyncio.current_task())
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        if b"Basic bWU6cHc=" not in heads[-1]:
            writer.write(reply(407))
            return writer.close()
        far = await asyncio.open_connection("127.0.0.1", int(s3.url.rpartition(":")[2]))
        writer.write(b"HTTP/1.1 200 Connected\r\n\r\n")
        await asyncio.gather(copy(reader, far[1]), copy(far[0], writer))

    with LabS3(tmp_path, pem=tmp_path / "pem") as s3:
        s3.put("a", DATA)
        url, trusting = f"{s3.url}/data/a", {"client_kwargs": {"verify": tmp_path / "ca.pem"}}
        async with await asyncio.start_server(tunnel, "127.0.0.1", 0) as proxy:
            address = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
            monkeypatch.setenv("https_proxy", f"http://me:pw@{address}")
            async with opened(trusting) as storage:
                assert [await fetch(storage, url, at) for at in (0, 9)] == [DATA, DATA[9:]]
            assert [head.split()[:2] for head in heads] == [[b"CONNECT", s3.url[8:].encode()]]
            async with opened() as storage:
                assert "is not trusted" in str(await refusal(storage, url))
            monkeypatch.setenv("https_proxy", address)
            async with opened(trusting) as storage:
                assert "check https_proxy" in str(await refusal(storage, url))
            await asyncio.gather(*relays)


@on_loop
async def test_text_stays_text_in_a_request():
    async with Scripted(lambda _: reply(200, b"ok")) as server:
        async with opened({"endpoint_url": server.url}) as storage:
            await fetch(storage, server.url + "/é a%20b%\r\nX: y?q=1 2#fragment")
            await fetch(storage, "s3://b/../a//b\r\nX: y")
            await refusal(storage, "s3://b/a", if_match="v\r\nX: y")
            assert (await refusal(storage, "http://a b/c")).kind == "other"
            with pytest.raises(StorageError, match="cannot be listed"):
                await listed(storage, server.url)
        async with opened({"headers": {"A": "b\r\nX: y"}}) as storage:
            assert "'A'" in str(await refusal(storage, server.url))
    assert [request.target for request in server.requests] == [
        "/%C3%A9%20a%20b%25%0D%0AX:%20y?q=1%202",
        "/b/../a//b%0D%0AX%3A%20y",
        "/b/a",
    ]
    assert not any("x" in request.headers for request in server.requests)


@on_loop
async def test_stat_of_a_url_signed_for_get_alone():
    server = Scripted(lambda r: reply(403) if r.method == "HEAD" else serve_object(r, DATA))
    async with server, opened() as storage:
        assert await storage.stat(server.url) == (server.url, len(DATA), "v1", False)


@on_loop
async def test_certificates(tmp_path, monkeypatch):
    authority, bundle = trustme.CA(), str(tmp_path / "ca.pem")
    authority.cert_pem.write_to_path(bundle)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    data = noise(3_000_000)
    with LabS3(tmp_path, pem=tmp_path / "pem") as s3:
        url = s3.put("a", data)

        async def attempt(how, endpoint=s3.url, client=None, **client_kwargs):
            options = {"endpoint_url": endpoint, "client": client, "client_kwargs": client_kwargs}
            async with opened(options) as storage:
                return await how(storage, url)

        for client in (None, "s3fs"):
            assert "is not trusted" in str(await attempt(refusal, client=client))
        by_name = s3.url.replace("127.0.0.1", "localhost")
        assert "mismatch" in str(await attempt(refusal, by_name, verify=bundle))
        assert "cannot load" in str(await attempt(refusal, verify=str(tmp_path / "absent")))
        assert await attempt(fetch, verify=False) == data
        monkeypatch.setenv("AWS_CA_BUNDLE", bundle)
        s3.set(cut_rate=0.3)
        for _ in range(4):
            assert await attempt(fetch) == data


@pytest.mark.parametrize(
    ("start", "more"),
    [(b"1\r\nx\r\n0\r\n", b"X: y\r\n"), (b"1;", b"x")],
    ids=["trailers", "chunk extension"],
)
@on_loop
async def test_framing_without_end_is_not_progress(start, more):
    async def endless(request):
        request.writer.write(CHUNKED + start)
        while not request.writer.is_closing():
            request.writer.write(more * 20_000)
            await asyncio.sleep(0.005)

    async with Scripted(endless) as server, opened(timeout=1) as storage:
        error = await asyncio.wait_for(refusal(storage, server.url), 30)
        assert error.kind == "unavailable"
        assert storage.counters.retries


@on_loop
async def test_hosts_that_are_no_longer_used_are_forgotten(s3, monkeypatch):
    monkeypatch.setattr(pool, "MAX_UNUSED_ORIGINS", 4)
    monkeypatch.setattr(base, "MAX_HOSTS", 4)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, 1, 6, "", ("127.0.0.1", 0))])
    s3.put("a", b"ok")
    async with opened() as storage:
        storage.limit_connections(2)
        for n in range(30):
            url = s3.url.replace("127.0.0.1", f"host{n}.test") + "/data/a"
            assert await fetch(storage, url) == b"ok"
        assert len(storage._pool._origins) <= 6
        assert len(storage._backends["http"]._chosen) <= 4


@on_loop
async def test_a_deadline_follows_the_watchdogs_clock():
    async with opened(timeout=0.1) as storage:
        context, now = storage._context, 0
        context.watchdog.now = lambda: now
        with pytest.raises(TimeoutError):
            async with context.within(0.001):
                await asyncio.sleep(0.05)
                now = 1
                await asyncio.Event().wait()
        assert now == 1


def cut_once(cut):
    """A server whose first GET gets `cut`, and then a closed connection."""
    cuts = [cut]

    def answer(request):
        if request.method == "HEAD":
            return reply(200, length=len(DATA), ETag='"v1"')
        if not cuts:
            return serve_object(request, DATA)
        request.writer.write(cuts.pop())
        request.writer.close()

    return Scripted(answer)


UNSIZED = reply(200, DATA[:40_000], length=None, ETag='"v1"')
CHUNKED = reply(200, b"1\r\nx\r\n0\r\n\r\n", length=None, Transfer_Encoding="chunked")


@pytest.mark.parametrize(
    ("cut", "known"),
    [
        (UNSIZED, {}),
        (UNSIZED, {"size": len(DATA)}),
        (UNSIZED, {"start": 50_000, "length": 9}),
        (CHUNKED, {"size": len(DATA)}),
        (reply(200, DATA[:9], ETag='"v1"'), {"size": len(DATA), "listed": "v1"}),
    ],
    ids=["no size", "a size", "a range", "chunked", "a wrong length"],
)
@on_loop
async def test_a_reply_that_ends_before_the_file_does_is_tried_again(cut, known):
    async with cut_once(cut) as server, opened() as storage:
        data = await fetch(storage, server.url, **known)
        assert data == DATA[known.get("start") :][: known.get("length")]
        assert storage.counters.retries == 1


@on_loop
async def test_a_cut_reply_is_neither_a_sample_nor_kept_in_the_cache(tmp_path):
    def sizes(pattern):
        options = {"batch_size": None, "num_workers": 0, "cache_dir": tmp_path}
        with asyncload.AsyncDataset(pattern, len, **options) as dataset:
            return list(dataset)

    async with cut_once(UNSIZED) as server:
        for _ in range(2):
            assert await asyncio.to_thread(sizes, server.url + "/s-{0..0}.bin") == [len(DATA)]


@on_loop
async def test_a_size_that_has_changed_is_no_fault_but_ends_offsets_that_have_no_version():
    async with Scripted(lambda _: reply(200, DATA)) as server, opened() as storage:
        assert await fetch(storage, server.url, size=500) == DATA
        assert (await refusal(storage, server.url, 100, 9, size=500)).kind == "changed"
