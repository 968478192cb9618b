"""What the audio and video decoders share of PyAV."""

import re
from typing import Any

from asyncload.decoders._checks import nameless

_DURATION = re.compile(r"(\d+):(\d+):(\d+\.?\d*)")  # Matroska's tag on each track


def open_container(file: Any, **options: str) -> Any:
    """Open a seekable file, with these demuxer options."""
    import av

    file.seek(0)
    # A playlist posing as media must not open the files and hosts that it names.
    options["protocol_whitelist"] = "none"
    return av.open(nameless(file), "r", options=options, metadata_errors="ignore")


def stated_seconds(container: Any, stream: Any) -> float | None:
    """The stream's duration according to its headers, if they give one."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if tag := _DURATION.match(stream.metadata.get("DURATION", "")):
        return int(tag[1]) * 3600 + int(tag[2]) * 60 + float(tag[3])
    if container.duration and len(container.streams) == 1:
        return float(container.duration / 1e6)
    return None
