"""A fast backend, and a general one for the buckets or hosts that it cannot serve."""

from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from asyncload._storage.base import Backend, Info, Read, Skip

MAX_HOSTS = 4096  # for which the choice is remembered


class Fallback:
    """Sends each bucket or host to `fast` if it `suits`, and otherwise to the fallback."""

    def __init__(
        self, fast: Backend, fallback: Callable[[], Backend], suits: Callable[[str], bool]
    ) -> None:
        self._fast, self._make_fallback, self._suits = fast, fallback, suits
        self._fallback: Backend | None = None
        self._chosen: dict[str, Backend] = {}

    def read(self, read: Read) -> Coroutine[Any, Any, None]:
        return self.backend_for(read.url).read(read)

    async def stat(self, url: str) -> Info:
        return await self.backend_for(url).stat(url)

    def list(
        self, url: str, *, recursive: bool, prefix: str = "", skip: Skip = None
    ) -> AsyncIterator[list[Info]]:
        return self.backend_for(url).list(url, recursive=recursive, prefix=prefix, skip=skip)

    def identity(self, url: str) -> str:
        return self._fast.identity(url)

    async def close(self) -> None:
        await self._fast.close()
        if self._fallback is not None:
            await self._fallback.close()

    def backend_for(self, url: str) -> Backend:
        host = url.split("/", 3)[2]
        backend = self._chosen.get(host)
        if backend is None:
            if self._suits(url):
                backend = self._fast
            else:
                backend = self._fallback = self._fallback or self._make_fallback()
            if len(self._chosen) >= MAX_HOSTS:
                self._chosen.clear()
            self._chosen[host] = backend
        return backend
