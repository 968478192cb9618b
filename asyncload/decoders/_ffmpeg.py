"""Media through FFmpeg, by way of PyAV: a file's streams, its clock, and its sound."""

import collections
import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from asyncload._errors import DecodeError
from asyncload._sources.reader import check_inflated
from asyncload.decoders._checks import Locate, Samples, Sound, nameless, prefetch

SEEKABLE = ("mov", "matroska")  # their times are exact, and they have an index

_DURATION = re.compile(r"(\d+):(\d+):(\d+\.?\d*)")  # Matroska's tag on each track
_READ_BUFFER = 32 << 10  # PyAV reads this much at a time
_JOINABLE = ("mpeg", "ogg")  # the clock of MPEG-TS, MPEG-PS and Ogg may start anew at any time
_BACKWARD_RESET, _FORWARD_RESET = 0.1, 10.0  # seconds, as in ffmpeg

_ENDLESS = 1 << 42  # samples; stands for a length that is not known yet
_TIMED = ("mov", "matroska", "asf", "flv", "mpeg", "nut", "ogg")  # FFmpeg makes up others' times
_STATE_A_DURATION = ("mov", "matroska", "asf")  # FFmpeg estimates that of others

# In seconds:
_ROUNDING = 0.002  # how far two timestamps in milliseconds may be out
_MIN_GAP = 0.015  # a smaller gap or overlap is left, until several add up to this
_RESTART_EVERY = 8
_MARGIN = 0.5  # longer than any packet
_PADDING = 0.25  # codecs pad a stream's duration by less than this

_JITTER_FRAMES = 8  # a gap is real if this many frames in a row show it
# The codecs whose frames have one size, and the packets that bring a new decoder up to speed.
_RUN_UPS = {"aac": 3, "ac3": 3, "eac3": 3, "mp2": 3, "mp3": 24, "opus": 24, "alac": 1, "flac": 1}


def open_container(file: Any, **options: str) -> Any:
    """Open a seekable file, with these demuxer options."""
    import av

    file.seek(0)
    # A playlist posing as media must not open the files and hosts that it names.
    options["protocol_whitelist"] = "none"
    return av.open(nameless(file), "r", options=options, metadata_errors="ignore")


def best_stream(container: Any, kind: str) -> Any:
    """The audio or video stream that the ffmpeg program would take, or `None`.

    That is the first of the largest, with those marked default ahead. Cover art does not count.
    """
    from av.stream import Disposition

    def score(stream: Any) -> int:
        size = stream.width * stream.height if kind == "video" else stream.channels
        return int(size + 5_000_000 * (Disposition.default in stream.disposition))

    streams = [
        stream
        for stream in getattr(container.streams, kind)
        if stream.codec_context and Disposition.attached_pic not in stream.disposition
    ]
    return max(streams, key=score, default=None)


def stream_to_decode(container: Any, kind: str, index: int | None) -> Any:
    """The stream with this index, or else the best."""
    if index is None:
        stream = best_stream(container, kind)
    else:
        streams = getattr(container.streams, kind)
        stream = next((s for s in streams if s.index == index and s.codec_context), None)
    if stream is None:
        number = "" if index is None else f" with stream_index {index!r}"
        raise DecodeError(f"the file has no {kind} stream{number} that FFmpeg can decode")
    stream.codec_context.thread_count = 1  # the workers are the parallelism
    return stream


def start_of(stream: Any) -> float:
    """The stream's first timestamp, in seconds."""
    return float((stream.start_time or 0) * (stream.time_base or 0))


def clock_zero(container: Any) -> float:
    """The timestamp of `offset=0`, in seconds: the start of the sound or pictures, if earlier."""
    streams = [best_stream(container, kind) for kind in ("video", "audio")]
    return min((start_of(s) for s in streams if s and s.start_time is not None), default=0.0)


def is_clock_reset(container: Any, step: float) -> bool:
    """Whether a step of these seconds between timestamps is where two recordings were joined."""
    if step > _FORWARD_RESET:
        return bool(container.format.name.startswith(_JOINABLE))
    return step < -_BACKWARD_RESET


def stated_seconds(container: Any, stream: Any) -> float | None:
    """The stream's duration according to its headers. Some give the time of its end instead."""
    matroska = container.format.name.startswith("matroska")
    if stream.duration and not matroska:
        return float(stream.duration * stream.time_base)
    if tag := _DURATION.match(stream.metadata.get("DURATION", "")):
        return int(tag[1]) * 3600 + int(tag[2]) * 60 + float(tag[3])
    if container.duration and len(container.streams) == 1:
        return float(container.duration / 1e6)
    return None


def prefetch_between(stream: Any, file: Any, start: int, stop: int) -> None:
    """Ask at once for the bytes between two timestamps, if the stream has an index."""
    if index := stream.index_entries:
        first = index[max(0, index.search_timestamp(start))]
        last = index.search_timestamp(stop, backward=False, any_frame=True)
        end = index[last] if last >= 0 else index[len(index) - 1]
        prefetch(file, first.pos, end.pos + end.size - first.pos + _READ_BUFFER)


# Reading sound.


class _Frame(NamedTuple):
    samples: Samples
    at: int | None  # where its timestamp puts it, in samples from the clock's zero
    is_restart: bool = False


def read_ffmpeg(
    file: Any, index: int | None, locate: Locate | None = None, needs_length: bool = False
) -> Sound:
    """All of the stream with this index, or of the best, or the samples that `locate` names."""
    import av

    length = None if needs_length else _ENDLESS
    try:
        if locate is not None:
            with _open(file) as container:
                track = _Track(container, index)
                if length := length or track.length(file):
                    wanted = locate(length, track.rate)
                    if not needs_length and track.restart_before(wanted.start) is None:
                        return track.from_start(wanted)
                    if part := track.from_restart(file, wanted):
                        return part
        with _open(file) as container:
            track = _Track(container, index)
            if locate is not None and length:
                return track.from_start(wanted)
            samples, rate, total = track.from_start(range(_ENDLESS))
    except av.FFmpegError as error:
        raise DecodeError(
            f"the audio is truncated, malformed or of an unknown format: {error.strerror}"
        ) from error
    if locate is not None:
        wanted = locate(total, rate)
        samples = samples[wanted.start : wanted.stop].copy()
    return Sound(samples, rate, total)


def _open(file: Any) -> Any:
    return open_container(file, ignore_length="1")  # an option for WAV


class _Track:
    """The sound of an open container, laid out on the file's clock with silence in its gaps.

        packets --decode--> frames, each with its timestamp --place--> samples, each in one place

    The first frames give the rate, channels and frame size. A segment has the same bits as that
    slice of the whole, even in a codec such as AAC, whose decoder draws noise from a state that
    lasts for the whole stream. For that, the whole is itself decoded afresh every few seconds, at a
    *restart*, and a segment is decoded from the restart before it.
    """

    def __init__(self, container: Any, index: int | None) -> None:
        from av.stream import Discard

        self._container, self._format = container, container.format.name
        self._stream = stream = stream_to_decode(container, "audio", index)
        self._codec = stream.codec_context.codec.canonical_name
        if self._format == "flac":  # only a checksum tells a cut between frames from one within
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        pictures = best_stream(container, "video")
        self._timed = pictures is not None or self._format.startswith(_TIMED)
        self._zero = None if pictures is None else clock_zero(container)
        self._indexed = stream
        if self._format.startswith("matroska"):  # which indexes only the pictures, if it has any
            self._indexed = pictures or stream
        for other in container.streams:
            if other.index not in (stream.index, self._indexed.index):
                other.discard = Discard.all

        self._first: Any = None  # frame
        self._grid: range | None = None  # where frames start if there are no gaps
        frames = self._frames(resumed=False)
        head = list(itertools.islice(frames, 2))
        if not head:
            raise DecodeError("the audio is truncated or malformed: none of it decodes")
        self._all = itertools.chain(head, frames)
        self._grid = self._grid_of(head)

    @property
    def rate(self) -> int:
        return int(self._first.sample_rate)

    def from_start(self, wanted: range) -> Sound:
        return self._gather(self._all, wanted)

    def length(self, file: Any) -> int | None:
        """The number of samples, if it can be found by decoding only the last few seconds."""
        end = self._place(stated_seconds(self._container, self._stream) or 0)
        last = self.from_restart(file, range(end, _ENDLESS))
        return last.total if last else None

    # Seeking.

    def _grid_of(self, head: list[_Frame]) -> range | None:
        if len(head) < 2 or not self._format.startswith(SEEKABLE):
            return None
        (first, start, _), (second, second_start, _) = head
        if start is None or second_start is None:
            return None
        start, slack = start + len(first), _ROUNDING * self.rate
        if abs(second_start - start) > slack:  # as a fragmented mp4 makes up for a late start
            start = second_start
        if self._codec.startswith("pcm_") and self._format.startswith("mov"):
            return range(start, _ENDLESS)  # its timestamps count samples
        # Other kinds of AAC depend on headers that may be far apart.
        plain = self._codec != "aac" or self._stream.codec_context.profile == "LC"
        if self._codec in _RUN_UPS and plain and len(second) >= 5 * slack:
            return range(start, _ENDLESS, len(second))
        return None

    def _on_grid(self, at: int) -> int | None:
        """The frame's start that this is, but for the rounding of timestamps."""
        if self._grid is None:
            return None
        start, step = self._grid.start, self._grid.step
        nearest = start + round((at - start) / step) * step
        return nearest if abs(nearest - at) <= _ROUNDING * self.rate else None

    def restart_before(self, at: int) -> int | None:
        """Where the restart is due from which to decode this sample."""
        if self._grid is None:
            return None
        every = _RESTART_EVERY * self.rate
        number = (at - round(_MARGIN * self.rate) - self._grid.start) // every
        return self._grid.start + number * every if number > 0 else None

    def _is_restart(self, recent: collections.deque[Any], packet: Any) -> bool:
        """Whether a restart fell due since the last packet, with no gap or jitter before it."""
        if self._grid is None or len(recent) != recent.maxlen:
            return False
        if packet.pts is None or recent[-1].pts is None:
            return False
        tick, start = self._stream.time_base, self._grid.start
        before, now = (self._place(p.pts * float(tick)) - start for p in (recent[-1], packet))
        if before // (every := _RESTART_EVERY * self.rate) >= now // every or now < every:
            return False
        return all(
            p.pts is not None and self._on_grid(self._place(p.pts * float(tick))) is not None
            for p in (*recent, packet)
        )

    def from_restart(self, file: Any, wanted: range) -> Sound | None:
        """Decode the wanted samples from the restart before them. `None` if there is none."""
        import av

        if (due := self.restart_before(wanted.start)) is None:
            return None
        assert self._grid is not None and self._zero is not None
        run_up = _RUN_UPS.get(self._codec, 1) * self._grid.step + _MARGIN * self.rate
        start, stop = (
            int((self._zero + at / self.rate) / self._indexed.time_base)
            for at in (due - run_up, wanted.stop + _MARGIN * self.rate)
        )
        try:
            self._container.seek(start, stream=self._indexed)
        except av.FFmpegError:
            return None
        prefetch_between(self._indexed, file, start, stop)
        self._stream.codec_context.flush_buffers()
        frames = self._frames(resumed=True)
        first = next(frames, None)
        if first is None or first.at is None or first.at > due + _MARGIN * self.rate / 2:
            return None
        return self._gather(itertools.chain([first], frames), wanted)

    # Decoding.

    def _decoded(self, resumed: bool) -> Iterator[tuple[Any, bool]]:
        """PyAV's frames, and whether each is a restart. After a seek, they begin at the next."""
        import av

        codec = None if resumed else self._stream.codec_context
        recent: collections.deque[Any] = collections.deque(maxlen=_RUN_UPS.get(self._codec, 1))
        for packet in self._container.demux(self._stream):
            if is_restart := self._is_restart(recent, packet):
                codec = self._new_decoder(recent)
            recent.append(packet)
            try:
                frames = codec.decode(packet) if codec else []
            except av.InvalidDataError:
                # MP3 has tags between frames, and a broadcast may be joined in the middle of one.
                if self._codec != "mp3" and (self._first is not None or self._format == "flac"):
                    raise
                continue
            for number, frame in enumerate(frames):
                yield frame, is_restart and not number

    def _new_decoder(self, run_up: collections.deque[Any]) -> Any:
        import av

        old = self._stream.codec_context
        if self._codec in ("alac", "flac") or self._codec.startswith("pcm_"):  # they have no state
            return old
        codec = av.CodecContext.create(old.name, "r")
        codec.extradata, codec.thread_count = old.extradata, 1
        codec.sample_rate, codec.layout = self.rate, self._first.layout
        for packet in run_up:
            with contextlib.suppress(av.InvalidDataError):
                codec.decode(packet)
        return codec

    def _frames(self, resumed: bool) -> Iterator[_Frame]:
        """Frames of floats. Like ffmpeg, it converts them all to the first's rate and channels."""
        import av

        converter = form = None
        tick, shift, last_pts, last_end = float(self._stream.time_base), 0.0, None, 0.0
        for frame, is_restart in self._decoded(resumed):
            first = self._first = self._first or frame
            if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
                yield from _drained(converter)
                converter = av.AudioResampler("flt", first.layout, first.sample_rate)
                # The usual form needs no converter, which takes as long as decoding does. But
                # PyAV miscounts the planes of eight channels or more.
                if (
                    form == ("fltp", first.layout.name, first.sample_rate)
                    and first.layout.nb_channels < 8
                ):
                    converter = None
            at = None
            if self._timed and frame.pts is not None and frame.pts != last_pts:
                if last_pts and is_clock_reset(self._container, (frame.pts - last_pts) * tick):
                    shift = last_end - frame.pts * tick
                last_pts, last_end = frame.pts, frame.pts * tick + shift
                self._zero = last_end if self._zero is None else self._zero
                at = self._place(last_end)
                at = self._on_grid(at) or at
            last_end += frame.samples / frame.sample_rate
            if converter is None:
                yield _Frame(frame.to_ndarray().T, at, is_restart and not shift)
                continue
            frame.pts = None
            for converted in converter.resample(frame):
                yield _Frame(_samples_of(converted), at, is_restart and not shift)
                at, is_restart = None, False
        yield from _drained(converter)

    def _place(self, timestamp: float) -> int:
        """The number of the sample at a timestamp in seconds."""
        return round((timestamp - (self._zero or 0)) * self.rate)

    # Placing.

    def _gather(self, frames: Iterator[_Frame], wanted: range) -> Sound:
        """The wanted samples. The length that comes with them is true if they reach the end."""
        pieces, end = [], 0
        for at, samples in _placed(frames, _MIN_GAP * self.rate):
            start = max(at, end, wanted.start)  # where frames overlap, the earlier stays
            end = max(end, at + len(samples))
            if start < min(end, wanted.stop):
                pieces.append((start - wanted.start, samples[start - at : wanted.stop - at]))
            size = (min(end, wanted.stop) - wanted.start) * samples.shape[1] * 4
            check_inflated("the audio", size)
            if end >= wanted.stop:
                total = _ENDLESS
                break
        else:
            total = end
            self._check_end(end)
        length = max(0, min(end, wanted.stop) - wanted.start)
        gathered = np.zeros((length, self._first.layout.nb_channels), np.float32)
        for at, samples in pieces:
            gathered[at : at + len(samples)] = samples
        return Sound(gathered, self.rate, total)

    def _check_end(self, end: int) -> None:
        if self._format.startswith(_STATE_A_DURATION):
            stated = stated_seconds(self._container, self._stream)
            found = (self._zero or 0) + end / self.rate - min(0, start_of(self._stream))
            if stated and found < stated - _PADDING:
                raise DecodeError(f"the audio is truncated: it has {found:.1f} s of {stated:.1f} s")


def _placed(frames: Iterator[_Frame], min_gap: float) -> Iterator[tuple[int, Samples]]:
    """Where each frame goes: straight after the last, unless the timestamps have moved for good."""
    coming = collections.deque(itertools.islice(frames, _JITTER_FRAMES))
    at = coming[0].at or 0
    while coming:
        frame = coming[0]
        if frame.at is not None and frame.is_restart:
            at = frame.at
        elif frame.at is not None and abs(frame.at - at) > min_gap:
            starts = itertools.accumulate((len(f.samples) for f in coming), initial=at)
            moves = [f.at - to for f, to in zip(coming, starts, strict=False) if f.at is not None]
            if min(moves) > min_gap or max(moves) < -min_gap:
                at += min(moves, key=abs)
        yield at, frame.samples
        at += len(frame.samples)
        coming.popleft()
        coming.extend(itertools.islice(frames, 1))


def _drained(converter: Any) -> list[_Frame]:
    frames = converter.resample(None) if converter else []
    return [_Frame(_samples_of(frame), None) for frame in frames]


def _samples_of(frame: Any) -> Samples:
    samples: Samples = frame.to_ndarray().reshape(frame.samples, -1)
    return samples
