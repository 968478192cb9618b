"""Real recordings: sound and pictures on one clock, through late starts, gaps, cuts and joins."""

import io
import random
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
from PIL import Image

from asyncload import DecodeError, decoders
from tests.formats.helpers import written
from tests.lazy.media import RATE, picture_packets, recording, shades, sound_packets, sweep

read = decoders.audio(mono=True)
FILMS = [
    *(("mp4", codec) for codec in ("aac", "libopus", "alac")),
    *(("matroska", codec) for codec in ("aac", "ac3", "flac", "libmp3lame")),
    ("webm", "libopus"),
    ("mpegts", "mp2"),
    ("flv", "aac"),
]
SOUNDS = [("ipod", "aac"), ("matroska", "libopus"), ("ogg", "libopus"), ("matroska", "pcm_s16le")]
FAULTS = ["none", "late sound", "late pictures", "lost packets", "pause"]


def beep(seconds, at):
    signal = sweep(seconds)
    signal[round(at * RATE) :][: RATE // 10] = 0.8 * np.sin(np.arange(RATE // 10) * 0.1)
    return signal


def onset(samples):
    return np.flatnonzero(np.abs(samples) > 0.4)[0] / RATE


def assert_segments_are_slices(data, offsets, tolerance=0):
    whole = read(data)
    for offset in offsets:
        np.testing.assert_allclose(
            read(data, offset=offset, duration=0.7),
            whole[round(offset * RATE) :][: round(0.7 * RATE)],
            rtol=0,
            atol=tolerance,
            strict=True,
        )
    centre = decoders.audio(mono=True, duration=0.5, clip="center")(data)
    expected = whole[(len(whole) - RATE // 2) // 2 :][: RATE // 2]
    np.testing.assert_allclose(centre, expected, rtol=0, atol=tolerance, strict=True)
    with pytest.raises(DecodeError, match=f"past the end.* {len(whole) / RATE:.3f} s"):
        read(data, offset=len(whole) / RATE + 0.001)
    return whole


@pytest.mark.parametrize(
    ("container", "codec", "fault"),
    [
        pytest.param(*kind, fault, marks=[] if (row - column) % 5 == 1 else [pytest.mark.slow])
        for row, kind in enumerate(FILMS + SOUNDS)
        for column, fault in enumerate(FAULTS)
    ],
)
def test_a_segment_is_a_slice_of_the_whole_and_a_beep_is_found_with_its_flash(
    container, codec, fault
):
    draw, is_film = random.Random(f"{container} {codec} {fault}"), (container, codec) in FILMS
    start, delay = draw.choice([1, 3, 500]), Fraction(draw.randint(2, 15), 10)
    gap_at, gap = draw.uniform(1, 6), Fraction(draw.randint(50, 1400), 1000)
    sound_at = start + delay * (fault == "late sound")
    pictures_at = start + delay * (fault == "late pictures")

    def moved(time):
        if fault == "lost packets" and gap_at <= time < gap_at + gap:
            return None
        return sound_at + time + gap * (fault == "pause" and time >= gap_at)

    # Both are at 10 s after `start`, which is past the first place that a decoder can seek to.
    signal = beep(11, float(10 + start - moved(9) + 9))
    pictures = np.zeros((110 * is_film, 16, 16, 3), np.uint8)
    pictures[round(10 * (10 + start - pictures_at)) :][:1] = 255
    data = recording(container, codec, signal, pictures, moved, pictures_at)

    offsets = [0, gap_at - 0.3, gap_at + 0.02, draw.uniform(0, 8), draw.uniform(8.5, 10), 10.6]
    found = onset(assert_segments_are_slices(data, offsets, 1e-4 * (container == "ogg")))
    first = start if is_film else sound_at
    assert found == pytest.approx(10 + start - first, abs=0.03)  # an encoder's delay may show
    if is_film:
        frames = [decoders.video(1)(data, offset=found + t) for t in (-0.02, 0.02, 0.08, 0.12)]
        assert [frame.mean() > 128 for frame in frames] == [False, True, True, False]


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_a_clip_holds_the_first_frame_until_the_pictures_start(container):
    data = recording(container, "aac", sweep(3), shades(20), pictures_at=1)
    clip = decoders.video(8)(data, offset=0.57)
    assert (clip.mean((1, 2, 3)) / 5).round().tolist() == [0, 0, 0, 0, 0, 1, 2, 3]
    assert len(decoders.video()(data)) == 20


def test_sound_that_starts_late_stays_with_its_pictures():
    data = recording("mp4", "aac", beep(3, at=1), shades(40), lambda time: time + 1)
    assert decoders.video(1)(data, offset=2).mean() == pytest.approx(100, abs=2)
    assert onset(read(data, offset=1.8, duration=0.5)) == pytest.approx(0.2, abs=0.03)
    assert not read(data, duration=0.9).any()


@pytest.mark.parametrize("gap", [Fraction(1, 50), Fraction(1, 5), 1])
def test_a_gap_is_silence(gap):
    data = recording("webm", "libopus", beep(3, at=2), moved=lambda t: t + gap * (t >= 1))
    assert onset(read(data)) == pytest.approx(2 + gap, abs=0.003)
    assert onset(read(data, offset=1.9, duration=1.5)) == pytest.approx(0.1 + gap, abs=0.003)


def test_timestamps_that_only_jitter_leave_the_sound_as_it_is():
    """As when a browser stamps each packet with the time at which it arrived."""

    def late(time):
        return time + Fraction([0, 0, 0, 45, 30, 17, 3][round(time * 50) % 7], 1000)

    steady, jittery = (recording("webm", "libopus", sweep(2), moved=m) for m in (None, late))
    assert np.array_equal(read(jittery)[: RATE * 3 // 2], read(steady)[: RATE * 3 // 2])


def test_a_gap_of_years_is_refused_before_it_is_filled():
    data = recording("webm", "libopus", sweep(2), moved=lambda t: t + 10**8 * (t >= 1))
    with pytest.raises(DecodeError, match="limit"):
        read(data)


def test_recordings_that_were_joined_follow_one_another():
    data = recording("mpegts", "mp2", beep(2, at=1), shades(20)) * 2
    assert len(read(data)) / RATE == pytest.approx(4, abs=0.05)
    assert onset(read(data, offset=2.5)) == pytest.approx(0.5, abs=0.05)
    assert decoders.video(1)(data, offset=3.05).mean() == pytest.approx(50, abs=2)


def test_sound_that_changes_its_rate_and_channels_keeps_the_first():
    later = written(soundfile.write, np.full((22050, 2), 0.01), 22050, format="MP3")
    data = recording("mp3", "libmp3lame", sweep(3)) + later
    assert decoders.audio()(data).shape == (1, pytest.approx(4 * RATE, abs=RATE / 8))


def test_a_broadcast_that_is_joined_midway_keeps_its_clock():
    data = recording("mpegts", "mp2", beep(5, at=4), shades(50))
    data = data[len(data) // 4 :]
    assert decoders.video(1)(data, offset=onset(read(data)) + 0.05).mean() == pytest.approx(
        200, abs=2
    )


def stream_copy(data, container, start, stop, shift=0):
    """The packets between two times, as `ffmpeg -c copy` keeps them."""
    cut = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(cut, "w", format=container) as out:
        stream = out.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux():
            if packet.size and start * RATE <= packet.pts < stop * RATE:
                packet.pts = packet.dts = packet.pts + shift * RATE
                packet.stream = stream
                out.mux(packet)
    return cut.getvalue()


def ogg(signal, subtype):
    with soundfile.SoundFile(out := io.BytesIO(), "w", RATE, 1, subtype, format="OGG") as file:
        for start in range(0, len(signal), RATE):
            file.write(signal[start : start + RATE])
    return out.getvalue()


def pages_of(data):
    return [b"OggS" + page for page in data.split(b"OggS")[1:]]


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
@pytest.mark.parametrize(("shift", "beep_at"), [(-2, 2), (0, 2.9), (60, 2.9)])
def test_ogg_cut_by_stream_copy(subtype, shift, beep_at):
    """`ffmpeg -ss 2 -i a.ogg -c copy` leaves a first page that starts before zero."""
    data = stream_copy(ogg(beep(6, at=4), subtype), "ogg", 1.1, 9, shift)
    whole = assert_segments_are_slices(data, [0, 0.5, 2.5, 3.9], 1e-4)
    assert onset(whole) == pytest.approx(beep_at, abs=0.05)
    assert len(whole) / RATE - onset(whole) == pytest.approx(2, abs=0.03)


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_ogg_that_has_lost_pages_keeps_its_clock(subtype):
    pages = pages_of(ogg(beep(8, at=7), subtype))
    data = b"".join(pages[:4] + pages[5:6] + pages[7:])
    whole = assert_segments_are_slices(data, np.arange(0, 8, 0.9), 1e-4)
    assert len(whole) == 8 * RATE and onset(whole) == pytest.approx(7, abs=0.003)


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_ogg_of_whole_pages_needs_no_closing_flag(subtype):
    """`ffmpeg -f segment` writes these."""
    pages = pages_of(full := ogg(sweep(6), subtype))
    assert np.array_equal(read(full), soundfile.read(io.BytesIO(full), dtype="float32")[0])
    whole = assert_segments_are_slices(b"".join(pages[:-2]), [0, 1.9], 1e-4)
    assert len(whole) > 2 * RATE and np.array_equal(whole, read(full)[: len(whole)])
    damaged = pages[4][:-1] + bytes([pages[4][-1] ^ 1])
    for broken in [*pages[:4], pages[4][:-1]], [*pages[:4], damaged, *pages[5:]]:
        with pytest.raises(DecodeError, match="truncated or malformed"):
            read(b"".join(broken))


def test_a_segment_of_loud_opus_in_a_speech_mode_is_within_the_stated_bound():
    tone = 0.98 * np.sin(np.arange(4 * RATE, dtype=np.float32) / 24)
    assert_segments_are_slices(recording("ogg", "libopus", tone, bit_rate=8000), [2.1, 3], 0.02)


@pytest.mark.parametrize(("start", "stop"), [(0, 2), (1, 3), (2, 4)])
def test_flac_cut_by_stream_copy(start, stop):
    """It keeps the first file's length, and its frames' numbers."""
    data = stream_copy(recording("flac", "flac", sweep(4)), "flac", start, stop)
    whole = assert_segments_are_slices(data, [0, 1.1, 1.7])
    assert len(whole) / RATE == pytest.approx(2, abs=0.2)
    with pytest.raises(DecodeError, match="truncated"):
        read(data[:-1])


# Which stream, and which way up.


def box(name, body):
    return (8 + len(body)).to_bytes(4) + name + body


def with_cover(data):
    at = data.rindex(b"moov") - 4
    jpeg = written(Image.new("RGB", (200, 200), "red").save, "JPEG")
    cover = box(b"covr", box(b"data", b"\0\0\0\x0d\0\0\0\0" + jpeg))
    handler = box(b"hdlr", bytes(8) + b"mdirappl" + bytes(9))
    tags = box(b"udta", box(b"meta", bytes(4) + handler + box(b"ilst", cover)))
    return data[:at] + box(b"moov", tags + data[at + 8 :])


def test_cover_art_is_never_the_video():
    data = recording("mp4", None, None, shades(8))
    for options in {}, {"offset": 0.3}:
        found, expected = (decoders.video(8)(d, **options) for d in (with_cover(data), data))
        assert np.array_equal(found, expected)
    song = recording("ipod", "aac", sweep(1), moved=lambda time: time + 2)
    assert np.array_equal(read(with_cover(song)), read(song))
    with pytest.raises(DecodeError, match="no video stream"):
        decoders.video()(with_cover(song))


@pytest.mark.parametrize(("default", "chosen"), [(None, 1), (0, 0), (2, 2)])
def test_the_stream_is_the_default_or_else_the_first_of_the_largest(default, chosen):
    sink, sizes = io.BytesIO(), [1, 2, 2]
    with av.open(sink, "w", format="matroska") as out:
        films = [out.add_stream("libx264", 10, width=16 * n, height=16) for n in sizes]
        tracks = [out.add_stream("flac", RATE, layout=f"{n}c") for n in sizes]
        for streams in (films, tracks) if default is not None else ():
            streams[default].disposition = av.stream.Disposition.default
        for number, (film, track) in enumerate(zip(films, tracks, strict=True)):
            out.mux(picture_packets(film, shades(2 + number, 16, film.width)))
            out.mux(sound_packets(track, sweep(1 + number)))
    assert decoders.video()(sink.getvalue()).shape == (2 + chosen, 3, 16, 16 * sizes[chosen])
    assert decoders.audio()(sink.getvalue()).shape == (sizes[chosen], (1 + chosen) * RATE)


@pytest.mark.parametrize(
    ("matrix", "turn"),
    [
        ((0, 1, -1, 0), lambda frames: np.rot90(frames, -1, (2, 3))),
        ((0, -1, 1, 0), lambda frames: np.rot90(frames, 1, (2, 3))),
        ((-1, 0, 0, -1), lambda frames: np.rot90(frames, 2, (2, 3))),
        ((-1, 0, 0, 1), lambda frames: frames[..., ::-1]),
        ((0, 1, 1, 0), lambda frames: frames.swapaxes(2, 3)),
    ],
)
def test_a_video_from_a_phone_is_upright(matrix, turn):
    pictures = np.random.default_rng(0).integers(0, 255, (30, 32, 48, 3), "u1")
    data = recording("mp4", None, None, pictures)
    a, b, c, d = (number << 16 for number in matrix)
    at = data.rindex(b"tkhd") + 44
    turned = data[:at] + np.array([a, b, 0, c, d, 0, 0, 0, 1 << 30], ">i4").tobytes()
    turned += data[at + 36 :]
    expected = turn(decoders.video()(data))
    assert np.array_equal(decoders.video()(turned), expected)
    assert np.array_equal(decoders.video(2)(turned, offset=2.5), expected[25:27])
    assert np.array_equal(decoders.video(size=expected.shape[2:])(turned), expected)


def test_colours_are_converted_on_the_calling_thread(monkeypatch):
    threads = []
    real = av.video.reformatter.VideoReformatter

    class Watched:
        def reformat(self, frame, **options):
            threads.append(options.get("threads"))
            return real().reformat(frame, **options)

    data = recording("mp4", None, None, shades(3))
    monkeypatch.setattr(av.video.reformatter, "VideoReformatter", Watched)
    assert len(decoders.video()(data)) == 3 and threads == [1] * 3
