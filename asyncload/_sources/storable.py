"""What `Source.save` can write."""

import inspect
from typing import Any, ClassVar

KINDS: dict[str, type["Storable"]] = {}


class Storable:
    """An object that `cls(**state())` rebuilds. Its `kind` and state are in the saved format."""

    kind: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        if kind := cls.__dict__.get("kind"):
            KINDS[kind] = cls

    def state(self) -> dict[str, Any]:
        """The constructor's arguments. Their names are in the saved format, and must not change.

        They are scalars, bytes, lists, tuples, dicts, arrays and storables.
        """
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}


class Rebuilt(Storable):
    """A storable that also pickles by its state, so it may hold memoryviews of its arrays."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.state())

    def replace(self, **changes: Any) -> Any:
        return _rebuild(type(self), self.state() | changes)


def _rebuild(cls: type, state: dict[str, Any]) -> Any:
    return cls(**state)
