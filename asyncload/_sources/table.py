"""What stands behind a `Source`, and is all that the pipeline knows of one."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from asyncload._sources.file import Span as Span
from asyncload._sources.file import fill
from asyncload._sources.storable import Storable
from asyncload._sources.strings import fingerprint_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from asyncload._order.plan import Grouping, Mixture

# The seed and the epoch. Only a mix depends on them.
EpochKey = tuple[int, int]

# The `storage_options` of the source that is asking for an item or a column. Records must be read
# to answer, and a table holds no credentials.
asking_options: ContextVar[dict[str, Any] | None] = ContextVar("asking_options", default=None)

_passed_over: "weakref.WeakSet[Table]" = weakref.WeakSet()  # by any dataset of this process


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

    def mixture(self) -> "Mixture | None":
        """The sources that a shuffle is to interleave. `None` unless it is a mix."""
        return None

    def bases(self) -> Sequence["Table"]:
        """The tables that it takes its items from. By default, they answer for it."""
        return ()

    def user_objects(self) -> list[Any]:
        """The user's functions and sequences that make its items. Nothing else in it can change."""
        return [found for base in self.bases() for found in base.user_objects()]

    def readers(self) -> list[Callable[[Any], Any]]:
        """The user's functions that the pipeline runs on stored bytes, to find their items."""
        return [reader for base in self.bases() for reader in base.readers()]

    def spend_listing(self) -> bool:
        """Note that a pass begins. True if it is the first since all of its files were listed."""
        fresh = [self not in _passed_over, *(base.spend_listing() for base in self.bases())]
        _passed_over.add(self)
        return all(fresh)

    def check_usable(self, *, cache_decoded: str | None, sampler: Any) -> None:
        """Raise if a dataset with these options could not read it. Most tables suit any."""
        for base in self.bases():
            base.check_usable(cache_decoded=cache_decoded, sampler=sampler)

    def checkpoint_marks(self) -> str:
        """What a checkpoint holds of a source with records, besides its fingerprint.

        The first word is its `contents`, and the second a digest of each `read=`.
        """
        digests = self.read_digests()
        return f"{self.contents()} {fingerprint_of(digests)}" if digests else ""

    def contents(self) -> str:
        """A fingerprint that does not depend on how records are grouped into blocks."""
        return self.fingerprint()

    def read_digests(self) -> list[str]:
        """A digest of `read=` for each table of records in it."""
        return [digest for base in self.bases() for digest in base.read_digests()]

    def filled(self, index: int, epoch_key: EpochKey, payloads: Sequence[bytes]) -> Any:
        """What `decode` gets, given the bytes of the item's spans. Override it to go faster."""
        return fill(self.item(index, epoch_key), payloads)

    def unlisted(self) -> "Table":
        """The same items without listed versions, which hold only for the run that saw them."""
        return self

    def is_estimated(self) -> bool:
        """Whether some counts of records are estimates, so that an index names no one record."""
        return any(base.is_estimated() for base in self.bases())

    def held_files(self) -> dict[str, str]:
        """The version of each file whose values it holds, and so no read would find changed."""
        return {url: version for base in self.bases() for url, version in base.held_files().items()}

    def class_names(self) -> list[str] | None:
        """What the items' class indices stand for, if they have any, and all alike."""
        first, *others = [base.class_names() for base in self.bases()] or [None]
        return first if all(other == first for other in others) else None

    def class_indices(self) -> "NDArray[Any] | None":
        """Each item's class index, if it has one that is the same in every epoch."""
        return None

    def column(self, name: str) -> "NDArray[Any]":
        """One field of every item."""
        raise TypeError(
            "only a manifest, records, or a source made from a list of dicts, has columns"
        )
