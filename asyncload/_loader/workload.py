"""What is to be loaded, as the training process sees it."""

from collections.abc import Callable
from typing import Any

from asyncload._order.groups import Grouping
from asyncload._sources.records.table import record_tables
from asyncload._sources.table import SpanTable, Table
from asyncload._workers.producer import SampleProducer
from asyncload._workers.source_producer import SourceProducer


class Workload:
    """Supplies the workers' producer, and says what the order needs to know of its samples."""

    producer: SampleProducer
    # `False` if only the workers can count the samples: then the producer's `load` returns an int.
    counts_itself = True
    goes_on_after_error = False  # `next()` may be called again after a bad batch
    # `False` if each pipeline would fetch the same bytes, so that "auto" is to stay at one.
    splits_cheaply = True
    has_records = False

    def count(self) -> int:
        """The number of samples."""
        raise NotImplementedError

    def fingerprint(self, count: int) -> str:
        """Tells these samples from others, in a checkpoint and between ranks."""
        raise NotImplementedError

    def span_table(self) -> SpanTable | None:
        """Lets the I/O process find each item's files without user code."""
        return None

    def grouping(self) -> Grouping | None:
        """Which samples share a block of records, if any do."""
        return None

    def stages(self) -> tuple[str, ...]:
        """The user's code that makes a sample, by name, for advice on what to make cheaper."""
        return ("the dataset's __getitem__",)

    def has_changed(self) -> bool:
        """Whether the workers' copy is out of date. It stays so until `sent`."""
        return False

    def sent(self) -> None:
        """The producer has just been packed for the workers."""

    def explain_unpicklable(self, error: Exception) -> str:
        return (
            f"your functions and source cannot be sent to the workers ({error}). Make handles, "
            "locks and clients inside the function or in worker_init_fn, or pass num_workers=0."
        )

    def clean_up(self) -> None:
        """Remove what the workers, now ended, may have left behind."""


class SourceWorkload(Workload):
    """A source and the functions that decode its items."""

    producer: SourceProducer

    def __init__(
        self,
        table: Table,
        decode: Callable[[Any], Any] | None,
        transform: Callable[[Any], Any] | None,
    ) -> None:
        self.producer = SourceProducer(table, decode, transform)
        self.has_records = bool(record_tables(table))
        self.splits_cheaply = not self.has_records

    def __setstate__(self, state: dict[str, Any]) -> None:
        """What a listing saw says nothing about the files in whatever run unpickles this."""
        old = state["producer"]
        vars(self).update(state)
        self.producer = SourceProducer(old.table.unlisted(), old.decode, old.transform)

    def count(self) -> int:
        return len(self.producer.table)

    def fingerprint(self, count: int) -> str:
        return self.producer.table.fingerprint()

    def span_table(self) -> SpanTable | None:
        return self.producer.table.span_table()

    def stages(self) -> tuple[str, ...]:
        stages = tuple(name for name in ("decode", "transform") if getattr(self.producer, name))
        return ("read",) * any(table.read for table in record_tables(self.producer.table)) + stages

    def grouping(self) -> Grouping | None:
        return self.producer.table.grouping()
