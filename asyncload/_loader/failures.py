"""Turns a helper's account of a failure into the error that the user sees."""

from asyncload._errors import AsyncloadError, DecodeError, ReadError, SampleError, printable, show
from asyncload._ipc.protocol import Failure
from asyncload._order.plan import as_key


def _with_trace(message: str, failure: Failure) -> str:
    if failure.trace:
        message += f"\n\nIn the helper process:\n{failure.trace.rstrip()}"
    return "\n".join(map(printable, message.split("\n")))


def sample_error(index: int | None, failure: Failure) -> SampleError:
    if failure.stage == "read":
        return ReadError(f"item {index}: {failure.summary}", as_key(index), failure.url)
    subject = "" if index is None else f" on item {index}"
    if failure.url and index is not None:
        subject += f" ({show(failure.url)})"
    message = f"{failure.stage} failed{subject}: {failure.summary}"
    return DecodeError(_with_trace(message, failure), as_key(index), failure.url)


def loader_error(failure: Failure) -> AsyncloadError:
    if failure.stage == "read":
        return ReadError(failure.summary, None, failure.url)
    return AsyncloadError(_with_trace(f"{failure.stage} failed: {failure.summary}", failure))


def too_many(limit: int, last: SampleError) -> SampleError:
    message = (
        f"more than max_errors={limit} samples were bad in this epoch (see .errors); the last: "
    )
    return type(last)(message + str(last), last.index, last.url)
