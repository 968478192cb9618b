"""A loopback HTTP server on the test's own loop, which answers as a function says."""

import asyncio
import contextlib
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    target: str
    headers: dict
    writer: asyncio.StreamWriter
    body: bytes


def reply(status=200, body=b"", length=True, **headers):
    lines = {name.replace("_", "-"): value for name, value in headers.items()}
    if length:
        lines["Content-Length"] = len(body) if length is True else length
    head = "".join(f"{name}: {value}\r\n" for name, value in lines.items())
    return f"HTTP/1.1 {status} X\r\n{head}\r\n".encode() + body


def s3_error(status, code, **headers):
    return reply(status, f"<Error><Code>{code}</Code></Error>".encode(), **headers)


def serve_object(request, data, etag="v1"):
    """What a well-behaved server answers."""
    if request.headers.get("if-match", f'"{etag}"') != f'"{etag}"':
        return reply(412)
    if "range" not in request.headers:
        return reply(200, data, ETag=f'"{etag}"', Accept_Ranges="bytes")
    first, last = request.headers["range"].removeprefix("bytes=").split("-")
    part = data[int(first) : int(last) + 1 if last else None]
    span = f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
    return reply(206, part, ETag=f'"{etag}"', Content_Range=span)


class Scripted:
    """`answer(request)` gives bytes to send, or None to send nothing. It may be async."""

    def __init__(self, answer):
        self.answer = answer
        self.requests = []
        self.connections = 0
        self.open = {}

    async def __aenter__(self):
        self.server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024)
        self.url = f"http://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exc_info):
        self.server.close()
        for _ in range(3):  # connections accepted a moment ago reach their handlers
            await asyncio.sleep(0)
        for task in self.open:
            task.cancel()
        await asyncio.gather(*self.open)

    async def _serve(self, reader, writer):
        self.connections += 1
        self.open[asyncio.current_task()] = writer
        with contextlib.suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            while not writer.is_closing():
                line, *fields = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {k.lower(): v for k, v in (field.split(": ", 1) for field in fields)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                self.requests.append(Request(*line.split(" ")[:2], headers, writer, body))
                answer = self.answer(self.requests[-1])
                if asyncio.iscoroutine(answer):
                    answer = await answer
                if answer and not writer.is_closing():
                    writer.write(answer)
        writer.close()
        del self.open[asyncio.current_task()]
