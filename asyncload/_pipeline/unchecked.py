"""Holds back the batches that were read before their pass began, until their files are checked.

The trainer may have rewritten a file in between. Like the scheduler that calls it, this is plain
synchronous code.
"""

from collections.abc import Iterable

from asyncload._ipc.protocol import Delivery
from asyncload._pipeline.commands import FindVersions, Outbox, StartQuery, TellTrainer
from asyncload._pipeline.record_blocks import RecordBlocks
from asyncload._pipeline.state import READING, Batch
from asyncload._storage.versions import same_version


class BatchCheck:
    """A read service's key. With no batch, the answers only have to be known for later."""

    def __init__(self, batch: Batch | None, *, at_begin: bool) -> None:
        self.batch = batch
        self.at_begin = at_begin  # any later one finds its answers waiting


class UncheckedBatches:
    """The deliveries that the trainer has yet to hear of."""

    def __init__(self, outbox: Outbox, records: RecordBlocks | None) -> None:
        self._outbox = outbox
        self._records = records
        self._held: dict[Batch, Delivery] = {}
        self._checks: dict[Batch, BatchCheck] = {}

    def __len__(self) -> int:
        return len(self._held)

    def deliver(self, batch: Batch, delivery: Delivery) -> None:
        """Pass a finished batch on, now or after its check."""
        if not batch.early_files and not _failed_early(batch, delivery):
            self._outbox.add(TellTrainer(delivery))
            return
        self._held[batch] = delivery
        if not batch.run.early:
            self._check(batch, at_begin=False)

    def begin(self, batches: Iterable[Batch]) -> None:
        """Check these, oldest first. Unfinished ones will then find the answers waiting."""
        if self._records:
            spans = [span for block in self._records.begin() for span in block.spans[:1]]
            self._prepare({url: listed for url, _, _, _, listed, _ in spans})
        for batch in batches:
            if batch.run.early or batch in self._checks:
                continue
            if batch in self._held:
                self._check(batch, at_begin=True)
            else:
                reading = [s for s in batch.samples if s.early and s.state is READING]
                files = {url: listed for s in reading for url, _, _, _, listed, _ in s.spans}
                self._prepare(files | batch.listed_versions())

    def finish(self, check: BatchCheck, versions: dict[str, str], now: float) -> Batch | None:
        """Deliver the batch if it is sound, or else return it, to be made again."""
        if not (batch := check.batch) or self._checks.pop(batch, None) is None:
            return None
        delivery = self._held[batch]
        changed = {
            url
            for url, (_, version) in batch.early_files.items()
            if not same_version(version, versions.get(url))
        }
        if changed or _failed_early(batch, delivery):  # the cause may have been mended since
            if self._records:
                self._records.outdate(changed)
            return batch
        del self._held[batch]
        self._outbox.add(
            TellTrainer(delivery._replace(read_at=now) if check.at_begin else delivery)
        )
        return None

    def drop(self, batch: Batch) -> Delivery | None:
        """Forget a batch, and give its delivery if that was held."""
        if check := self._checks.pop(batch, None):
            self._outbox.cancel_reads([check])
        return self._held.pop(batch, None)

    def _check(self, batch: Batch, *, at_begin: bool) -> None:
        check = self._checks[batch] = BatchCheck(batch, at_begin=at_begin)
        files = {} if _failed_early(batch, self._held[batch]) else batch.listed_versions()
        self._outbox.add(StartQuery(check, FindVersions(files)))

    def _prepare(self, files: dict[str, str | None]) -> None:
        if files:
            self._outbox.add(StartQuery(BatchCheck(None, at_begin=True), FindVersions(files)))


def _failed_early(batch: Batch, delivery: Delivery) -> bool:
    return batch.early and bool(delivery.error or delivery.passed_over or delivery.swallowed)
