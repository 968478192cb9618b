"""A scout: it runs coming samples in a sandbox, to learn which files they will ask for.

It never waits. At a call that it has no answer to, it names the call and gives the sample up. If
more calls are expected, the sample comes back once that one is answered, and starts again. A blank
image saves both that wait and the decoding. Results and errors are dropped, so it may be wrong.
"""

import contextlib
import functools
import io
import threading
import time
from collections.abc import Callable
from typing import Any

from asyncload._ipc.protocol import NamedCalls, ReadFile, ScoutedSample, ScoutTask, StorageCall
from asyncload._order.plan import as_key
from asyncload._storage.base import StorageError
from asyncload._workers.io_client import FileData
from asyncload._workers.seeding import DECODE, seed_sample
from asyncload._wrap.access import SampleReads, StopSample, StorageAccess, run_user_code

_IMAGE_FORMATS = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "webp": "WEBP", "bmp": "BMP"}
_WHOLE_REPLY = "://GET;;;"  # in the URL of a client's request for all of a file


class _Attempt(SampleReads):
    """One run of one sample. It ends at call number `depth`, or at its own end if that is 0."""

    def __init__(self, sample: ScoutedSample, depth: int, stand_ins: bool) -> None:
        super().__init__(None, 0, sample.answers)
        self.depth = depth
        self.stand_ins = stand_ins
        self.named: list[StorageCall] = []
        self.had_stand_in = False
        self.reached_depth = False


class ScoutAccess(StorageAccess):
    """Answers from what came with the sample, and otherwise names the call and stops."""

    scouting = True

    def answer(self, call: StorageCall) -> Any:
        attempt, in_main = self.sample, threading.current_thread() is threading.main_thread()
        if not isinstance(attempt, _Attempt) or not self.client:
            raise StopSample  # in a thread that has outlived its sample
        if attempt.stopped and in_main:
            attempt.stop()
        attempt.calls += 1
        ready = attempt.ready.get((type(call), call))
        if ready is None and call.url not in self.written:
            attempt.named.append(call)
        if attempt.depth and attempt.calls >= attempt.depth:
            attempt.reached_depth = True
        elif isinstance(ready, StorageError):
            return ready
        elif attempt.stand_ins and (blank := _stand_in(call)):
            attempt.had_stand_in = True
            return FileData(blank, len(blank), None)
        elif ready is not None:
            return self.client.open(ready)
        elif not in_main:
            time.sleep(0.002)  # for the sample's other threads to name their files too
        attempt.stop()


def _stand_in(call: StorageCall) -> bytes | None:
    kind = _IMAGE_FORMATS.get(call.url.rpartition(".")[2].lower())
    if kind is None or type(call) is not ReadFile or call.start or call.length is not None:
        return None
    image = _blank_image(kind)
    if not call.url.startswith("client+") or call.max_size:
        return image
    head = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(image)
    return head + image if _WHOLE_REPLY in call.url else None


@functools.cache
def _blank_image(kind: str) -> bytes:
    from PIL import Image

    Image.new("RGB", (32, 32)).save(file := io.BytesIO(), kind)
    return file.getvalue()


class Scout:
    """Runs a `ScoutTask`. Its first sample runs to the end, to do what a dataset does only once."""

    def __init__(
        self, dataset: Any, whole_batches: bool, access: ScoutAccess, init: Callable[[], Any] | None
    ) -> None:
        self._dataset = dataset
        self._whole_batches = whole_batches
        self._access = access
        self._init = init  # `worker_init_fn`, until it has run
        self._depth: int | None = None  # the calls of the first sample that ran to its end

    def run(self, task: ScoutTask) -> list[NamedCalls]:
        return [self._scout(task, sample, task.stand_ins) for sample in task.samples]

    def _scout(self, task: ScoutTask, sample: ScoutedSample, stand_ins: bool) -> NamedCalls:
        warm = self._depth is not None
        depth = (task.depth or self._depth or 0) if warm else 0
        self._access.sample = attempt = _Attempt(sample, depth, stand_ins)
        [(_, error)] = run_user_code(functools.partial(self._attempt, attempt, task, sample))
        self._access.sample = None
        if error is not None and attempt.had_stand_in and not attempt.stopped:
            return self._scout(task, sample, False)  # it needs the real image
        if not warm and not attempt.stopped:
            self._depth = attempt.calls
        again = bool(attempt.named) and attempt.stopped and not attempt.reached_depth
        return NamedCalls(attempt.named, again)

    def _attempt(self, attempt: _Attempt, task: ScoutTask, sample: ScoutedSample) -> None:
        if self._init:
            with contextlib.suppress(Exception):  # the sandbox may refuse what it does
                self._init()
            if attempt.stopped:
                raise StopSample
            self._init, attempt.calls = None, 0
        seed_sample(task.seed, task.epoch, sample.position, DECODE)
        self.call(as_key(sample.item_index))

    def call(self, key: Any) -> None:
        if self._whole_batches:
            self._dataset.__getitems__([key])
        else:
            self._dataset[key]
