"""Hooks for the aiohttp sessions inside s3fs and fsspec's HTTP client."""

from typing import Any

from asyncload._storage.base import Counters

_PUBLIC = {"accept", "accept-encoding", "if-match", "if-none-match", "range", "user-agent"}


def trace_config(counters: Counters) -> Any:
    """Counts each request that is sent, and keeps private headers from following a redirect.

    By itself, aiohttp holds back only `Authorization` from another origin.
    """
    import aiohttp
    from yarl import URL

    async def sent(session: Any, context: Any, request: Any) -> None:
        counters.requests += 1

    async def redirected(session: Any, context: Any, request: Any) -> None:
        reply = request.response
        location = reply.headers.get("Location") or reply.headers.get("URI") or ""
        try:
            same = reply.url.join(URL(location)).origin() == reply.url.origin()
        except ValueError:
            same = False
        if not same:
            for name in {name.lower() for name in request.headers} - _PUBLIC:
                del request.headers[name]

    config: Any = aiohttp.TraceConfig()
    config.on_request_headers_sent.append(sent)
    config.on_request_redirect.append(redirected)
    config.freeze()
    return config
