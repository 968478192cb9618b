"""What a parser finds in an archive."""

from typing import NamedTuple

PLAIN = -1  # as in tar: the range is the contents. Zip's own methods follow.
STORED = 0
DEFLATED = 8


class ArchiveMember(NamedTuple):
    """A file in an archive. In a zip, the range begins at the member's local header."""

    name: str
    start: int
    length: int
    method: int = PLAIN
    packed: int = 0  # bytes of data in the range
    size: int = 0  # bytes once inflated
    crc: int = 0
