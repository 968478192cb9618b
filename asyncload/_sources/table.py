"""What stands behind a `Source`, and is all that the pipeline knows of one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from asyncload._sources.file import Span as Span
from asyncload._sources.file import fill
from asyncload._sources.storable import Storable

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from asyncload._order.plan import Grouping

# The seed and the epoch. Only a mix depends on them.
EpochKey = tuple[int, int]

# The `storage_options` of the source that is asking for an item or a column. Records must be read
# to answer, and a table holds no credentials.
asking_options: ContextVar[dict[str, Any] | None] = ContextVar("asking_options", default=None)


class SpanTable(Protocol):
    """The files of each item. Unpickling and using it runs no user code and imports no torch.

    A record has no files of its own, so its entry is a `RecordRef`.
    """

    def spans(self, indices: Sequence[int], epoch_key: EpochKey) -> list[Sequence[Span]]: ...


class Table(Storable, ABC):
    """Items by index.

    Tables travel to helpers by pickle protocol 5, which shares NumPy arrays instead of copying
    them, so bulk data belongs in arrays. They may be read-only there.
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def item(self, index: int, epoch_key: EpochKey) -> Any:
        """The item, with a `File` for each file. It may run user code."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of which items these are, equal on all ranks and runs, and holding no secret."""

    def span_table(self) -> SpanTable | None:
        """The items' files, for the I/O process to look up. With `None`, it asks a worker."""
        return None

    def grouping(self) -> "Grouping | None":
        """Which items share a block. `None` unless some are records."""
        return None

    def filled(self, index: int, epoch_key: EpochKey, payloads: Sequence[bytes]) -> Any:
        """What `decode` gets, given the bytes of the item's spans. Override it to go faster."""
        return fill(self.item(index, epoch_key), payloads)

    def unlisted(self) -> "Table":
        """The same items without listed versions, which hold only for the run that saw them."""
        return self

    def is_estimated(self) -> bool:
        """Whether some counts of records are estimates, so that an index names no one record."""
        return False

    def held_files(self) -> dict[str, str]:
        """The version of each file whose values it holds, and so no read would find changed."""
        return {}

    def class_names(self) -> list[str] | None:
        """What the items' class indices stand for, if they have any."""
        return None

    def class_indices(self) -> "NDArray[Any] | None":
        """Each item's class index, if it has one that is the same in every epoch."""
        return None

    def column(self, name: str) -> "NDArray[Any]":
        """One field of every item."""
        raise TypeError(
            "only a manifest, records, or a source made from a list of dicts, has columns"
        )
