"""The TLS transport, against the lab's server."""

import asyncio

import pytest
import trustme

from tests.storage.helpers import fetch, noise, on_loop, opened, refusal, until
from tests.support.s3 import INSTANT, LabS3


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "pem")
    with LabS3(folder, pem=folder / "pem") as s3:
        s3.trusting = {"client_kwargs": {"verify": folder / "ca.pem"}}
        yield s3


@pytest.fixture
def s3(server):
    server.set(**INSTANT)
    server.reset()
    return server


@pytest.mark.parametrize("faults", [{}, {"ignore_range": 1}, {"cut_rate": 0.2, "reset_rate": 0.2}])
@on_loop
async def test_replies_of_any_number_of_records_arrive_whole(s3, faults):
    s3.set(**faults)
    async with opened(s3.trusting) as storage:
        for size in (0, 1, 16_384, 16_385, 200_000, 3_000_000):
            s3.put("a", data := noise(size, size))
            url, start, length = f"{s3.url}/data/a", size // 3, size // 2
            assert await fetch(storage, url) == data
            assert await fetch(storage, url, start, length) == data[start : start + length]
    assert faults or s3.stats()["connections"] == 1


@on_loop
async def test_a_connection_that_the_server_retires_costs_no_retry(s3):
    s3.put("a", data := noise(16_000))
    s3.set(close_every=10)
    async with opened(s3.trusting) as storage:
        for _ in range(50):
            assert await fetch(storage, f"{s3.url}/data/a") == data
        assert storage.counters.retries == 0
    assert s3.stats()["get"] == 50 and s3.stats()["connections"] in (5, 6)


@on_loop
async def test_a_request_that_overfills_the_socket_is_sent_whole(s3):
    s3.put("a", b"data")
    async with opened(s3.trusting | {"headers": {"X-Long": "x" * 6_000_000}}) as storage:
        assert await fetch(storage, f"{s3.url}/data/a") == b"data"
        assert storage.counters.retries == 0


@on_loop
async def test_a_handshake_that_is_cut_or_cancelled_leaves_no_socket(s3):
    greeted, closed, hang_up = [], [], False

    async def answer(reader, writer):
        greeted.append(await reader.read(65536))
        if not hang_up:
            closed.append(await reader.read())
        writer.close()

    listener = await asyncio.start_server(answer, "127.0.0.1", 0)
    url = f"https://127.0.0.1:{listener.sockets[0].getsockname()[1]}/a"
    async with listener, opened(s3.trusting, timeout=1) as storage:
        reading = asyncio.create_task(fetch(storage, url))
        await until(lambda: greeted)
        reading.cancel()
        await until(lambda: closed)
        hang_up = True
        assert "Connection reset" in (await refusal(storage, url)).reason
