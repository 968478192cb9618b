"""What is to be loaded, as the training process sees it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from asyncload._ipc import code_transfer
from asyncload._ipc.code_packer import Met
from asyncload._ipc.code_transfer import PackedCode, Survey
from asyncload._order.schedule import Schedule
from asyncload._order.stream_schedule import StreamSchedule
from asyncload._sources.streams import StreamTable
from asyncload._sources.table import SpanTable, Table
from asyncload._workers.producer import (
    DatasetWorkers,
    ProcessSettings,
    SampleProducer,
    WorkerConfig,
)
from asyncload._workers.source_producer import SourceProducer


class _Packed(NamedTuple):
    """What the workers were last sent."""

    config: WorkerConfig
    met: Sequence[Met]
    survey: Survey


class Workload:
    """Supplies the workers' producer, and says what the order needs to know of its samples."""

    producer: SampleProducer
    workers: DatasetWorkers | None = None  # under `wrap`
    epochs_set: list[int]  # there, the calls to `set_epoch` that the workers have yet to hear of
    goes_on_after_error = False  # `next()` may be called again after a bad batch
    is_grouped = False  # some samples are fetched together

    def count(self) -> int:
        """The number of samples."""
        raise NotImplementedError

    def fingerprint(self, count: int) -> str:
        """Tells these samples from others, in a checkpoint and between ranks."""
        raise NotImplementedError

    def span_table(self) -> SpanTable | None:
        """Lets the I/O process find each item's files without user code."""
        return None

    def schedule(self, order: dict[str, Any]) -> Schedule:
        """The way through its samples. `order` holds fields of `OrderOptions`."""
        return Schedule(self.count, self.fingerprint, **order)

    def spend_listing(self) -> bool:
        """Note that a pass begins. True if no listing of its files has served an earlier pass."""
        return True

    def stages(self) -> tuple[str, ...]:
        """The user's code that makes a sample, by name, for advice on what to make cheaper."""
        return ("the dataset's __getitem__",)

    def pack(self, config: WorkerConfig) -> PackedCode | WorkerConfig:
        """What the workers are to be started with."""
        raise NotImplementedError

    def has_changed(self) -> bool:
        """Whether the workers' copy is out of date. It stays so until the next `pack`."""
        raise NotImplementedError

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
    _packed: _Packed | None = None

    def __init__(
        self,
        table: Table,
        decode: Callable[[Any], Any] | None,
        transform: Callable[[Any], Any] | None,
    ) -> None:
        self.producer = SourceProducer(table, decode, transform)
        self.is_grouped = table.grouping() is not None or isinstance(table, StreamTable)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_packed"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Forget the listed versions, which say nothing of the files in a later run."""
        old = state["producer"]
        vars(self).update(state)
        self.producer = SourceProducer(old.table.unlisted(), old.decode, old.transform)

    def count(self) -> int:
        return len(self.producer.table)

    def fingerprint(self, count: int) -> str:
        return self.producer.table.fingerprint()

    def pack(self, config: WorkerConfig) -> PackedCode | WorkerConfig:
        """Pickle it if there are workers, and note what `has_changed` is to compare with."""
        inline = config.settings.num_workers == 0
        code = config if inline else code_transfer.pack(config)
        met = code.met if isinstance(code, PackedCode) else ()
        self._packed = _Packed(config, met, self._survey(config, met))
        return code

    def has_changed(self) -> bool:
        if not (packed := self._packed):
            return False
        return self._survey(packed.config, packed.met).differs_from(packed.survey)

    def _survey(self, config: WorkerConfig, met: Sequence[Met]) -> Survey:
        """Only of the user's own objects, since the rest of a table is large and never changes."""
        producer, table = self.producer, self.producer.table
        value: Any = table.readers()  # with no workers, nothing else runs ahead of its pass
        # Decoded samples are kept under a digest of the code, which is taken when it is loaded.
        if config.settings.num_workers != 0 or config.settings.cache_decoded is not None:
            code = producer.decode, producer.transform, config.collate_fn, config.worker_init_fn
            value = value, code, table.user_objects(), ProcessSettings.current()
        return Survey(met, value).forget_values()

    def spend_listing(self) -> bool:
        return self.producer.table.spend_listing()

    def span_table(self) -> SpanTable | None:
        return self.producer.table.span_table()

    def stages(self) -> tuple[str, ...]:
        stages = tuple(name for name in ("decode", "transform") if getattr(self.producer, name))
        if isinstance(table := self.producer.table, StreamTable):
            return ("process",) * any(part.process for part in table.parts) + stages
        return ("read",) * bool(self.producer.table.readers()) + stages

    def schedule(self, order: dict[str, Any]) -> Schedule:
        if isinstance(table := self.producer.table, StreamTable):
            return StreamSchedule(table.sources(), **order)
        grouping, mixture = table.grouping(), table.mixture()
        return Schedule(self.count, self.fingerprint, grouping=grouping, mixture=mixture, **order)
