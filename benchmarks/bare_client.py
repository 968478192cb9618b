"""The least that Python can do for a signed GET: a uvloop protocol with no retries or checks."""

import asyncio
import itertools
import os
import ssl
import time
from urllib.parse import urlsplit

import uvloop

from asyncload._storage.s3.credentials import Signer
from asyncload._storage.s3.settings import Keys
from benchmarks.job import Job


class _Reader(asyncio.Protocol):
    """Asks for one object after another, and copies each into a ring of buffers."""

    def __init__(self, client: "_Client") -> None:
        self.client, self.closed = client, asyncio.get_running_loop().create_future()

    def connection_made(self, transport) -> None:
        self.transport = transport
        self.ask()

    def connection_lost(self, error) -> None:
        if not self.closed.done():
            self.closed.set_result(None)

    def ask(self) -> None:
        path, self.rest = next(self.client.paths), None
        signed = self.client.signer.headers("GET", path, "", time.time())
        self.transport.write(f"GET {path} HTTP/1.1\r\n{signed}\r\n".encode())

    def data_received(self, data: bytes) -> None:
        body = memoryview(data)
        if self.rest is None:  # the lab's server sends a head in one piece, its length last
            head = data[: data.index(b"\r\n\r\n")]
            assert head.startswith(b"HTTP/1.1 200")
            self.last, body = b"Connection: close" in head, body[len(head) + 4 :]
            self.rest = next(self.client.buffers)[: int(head.rpartition(b" ")[2])]
        self.rest[: len(body)] = body
        self.rest = self.rest[len(body) :]
        if not self.rest:
            self.client.reads += 1
            self.transport.abort() if self.last else self.ask()


class _Client:
    def __init__(self, job: Job, in_flight: int) -> None:
        self.server = urlsplit(os.environ["AWS_ENDPOINT_URL"])
        self.tls = ssl.create_default_context() if self.server.scheme == "https" else None
        self.signer = Signer(Keys("dummy-key", "dummy-secret"), self.server.netloc, "us-east-1")
        self.paths = itertools.cycle([url.removeprefix("s3:/") for url in job.urls()])
        size = round(job.files.mean_size())
        self.buffers = itertools.cycle([memoryview(bytearray(size)) for _ in range(in_flight)])
        self.reads = 0

    async def keep_reading(self) -> None:
        connect, server = asyncio.get_running_loop().create_connection, self.server
        while True:
            _, reader = await connect(
                lambda: _Reader(self), server.hostname, server.port, ssl=self.tls
            )
            await reader.closed


def measure(job: dict, seconds: float, in_flight: int) -> dict:
    """The rate, and the CPU of a read, once all its connections are open."""

    async def main() -> dict:
        client = _Client(Job(**job), in_flight)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(client.keep_reading()) for _ in range(in_flight)]
            while client.reads < 4 * in_flight:
                await asyncio.sleep(0.1)
            client.reads, start, cpu = 0, time.perf_counter(), time.process_time()
            await asyncio.sleep(seconds)
            result = {
                "rate": client.reads / (time.perf_counter() - start),
                "cpu_io_us": (time.process_time() - cpu) / client.reads * 1e6,
            }
            for task in tasks:
                task.cancel()
        return result

    return uvloop.run(main())
