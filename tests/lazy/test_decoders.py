"""Segments and clips equal the same slice of a whole decode."""

import io
import random

import av
import numpy as np
import pytest

from asyncload import DecodeError, decoders
from asyncload.decoders import _audio, _video
from tests.lazy.media import FPS, SOUNDS, VIDEOS, film, frames_of, sound

OPUS, LOSSY, RESAMPLED = 1e-2, 1e-4, 1e-4  # within what docs/lazy.md states


@pytest.fixture
def only_by_seeking(monkeypatch):
    def forbid():
        monkeypatch.setattr(_audio, "_read_whole", None)
        monkeypatch.setattr(_video._Video, "_from_start", None)

    return forbid


@pytest.mark.parametrize(
    ("kind", "rate", "channels"),
    [
        *((kind, 16000, 1) for kind in SOUNDS),
        *((kind, 44100, 2) for kind in ("wav", "flac", "mp3", "vbr.mp3")),
        ("opus", 48000, 2),
    ],
)
@pytest.mark.parametrize("new_rate", [None, 22050])
def test_a_segment_is_a_slice_of_the_whole(kind, rate, channels, new_rate, only_by_seeking):
    data, decode = sound(kind, 6, rate, channels), decoders.audio(new_rate)
    whole, rate, draw = decode(data), new_rate or rate, random.Random(0)
    lossless = RESAMPLED if new_rate else 0
    tolerance = {"wav": lossless, "flac": lossless, "opus": OPUS}.get(kind, LOSSY)
    if kind != "untagged.mp3":
        only_by_seeking()
    cases = [(0, 1), (0.01, 0.001), (5.5, 0.5), (5.5, 9), (3, None), (5.9999, 1)]
    for offset, duration in cases + [(draw.uniform(0, 5), draw.random()) for _ in range(8)]:
        expected = whole[:, round(offset * rate) :][:, : duration and round(duration * rate)]
        found = decode(data, offset=offset, duration=duration)
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, strict=True)


def in_mp4(seconds):
    with av.open(out := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("aac", 16000, layout="mono")
        samples = decoders.audio()(sound("wav", seconds))
        frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
        frame.sample_rate = 16000
        container.mux([*stream.encode(frame), *stream.encode()])
    return out.getvalue()


def understated(wav):
    at = wav.index(b"data") + 4
    return wav[:at] + (32000).to_bytes(4, "little") + wav[at + 4 :]


@pytest.mark.parametrize(
    "make",
    [
        lambda: in_mp4(6),
        lambda: understated(sound("wav")),
        lambda: sound("mp3", 3) * 2,
        lambda: b"ID3\3\0\0\0\0\1\0" + bytes(128) + sound("mp3") + b"TAG" + bytes(125),
    ],
)
def test_segments_of_sounds_that_cannot_be_taken_at_their_word(make):
    data, decode = make(), decoders.audio(mono=True)
    whole = decode(data)
    for offset in (0.25, 0.75, 2.75, 5):
        expected = whole[round(offset * 16000) :][:8000]
        found = decode(data, offset=offset, duration=0.5)
        np.testing.assert_allclose(found, expected, rtol=0, atol=LOSSY, strict=True)


@pytest.mark.parametrize("kind", ["wav", "flac", "opus", "mp3", "vbr.mp3"])
def test_an_offset_past_the_end_of_a_sound_gives_its_duration(kind, only_by_seeking):
    only_by_seeking()
    for offset in (6, 1000):
        with pytest.raises(DecodeError, match=rf"offset={offset} is past the end.* 6\.000 s"):
            decoders.audio()(sound(kind), offset=offset, duration=1)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3"])
def test_a_segment_of_the_lost_part_of_a_truncated_sound_is_an_error(kind):
    with pytest.raises(DecodeError, match="truncated"):
        decoders.audio()(sound(kind)[: len(sound(kind)) // 2], offset=2.5, duration=1)


def test_placing_a_segment():
    data, whole = sound("flac"), decoders.audio(mono=True)(sound("flac"))
    assert (decoders.audio(mono=True, duration=2)(data) == whole[:32000]).all()
    centred = decoders.audio(mono=True, duration=2, clip="center")
    assert (centred(data) == whole[32000:64000]).all()
    assert (centred(data, offset=1) == whole[16000:48000]).all()
    assert (centred(data, duration=60) == whole).all()
    for seed in range(5):
        random.seed(seed)
        found = decoders.audio(mono=True, duration=2, clip="random")(data)
        assert (found == whole[random.Random(seed).randint(0, 64000) :][:32000]).all()


@pytest.mark.parametrize("name", VIDEOS)
def test_a_clip_is_a_slice_of_the_whole(name, folder, only_by_seeking):
    data = film(name, folder)
    whole, times = frames_of(data)
    if name not in ("live.webm", "h264.ts", "refresh.mp4"):  # no duration, index or keyframes
        only_by_seeking()
    for first in (0, 1, 17, 18, 19, 20, 21, 39, 58, 79, 90, 99):
        expected = whole[np.minimum(first + 3 * np.arange(6), 99)]
        for offset in (times[first], times[first] + 0.01):
            assert np.array_equal(decoders.video(6, stride=3)(data, offset=offset), expected), first
    assert np.array_equal(decoders.video()(data, offset=times[85]), whole[85:])
    assert np.array_equal(decoders.video(stride=30)(data), whole[::30])
    assert np.array_equal(
        decoders.video(5, stride=30, clip="random")(data), whole[[0, 30, 60, 90, 99]]
    )
    with pytest.raises(DecodeError, match=r"offset=60 is past the end: the video lasts \d\.\d+ s"):
        decoders.video(4)(data, offset=60)

    firsts = set()
    for seed in range(12):
        random.seed(seed)
        clip = decoders.video(8, stride=4, clip="random")(data)
        firsts.add(first := [np.array_equal(clip[0], frame) for frame in whole].index(True))
        assert np.array_equal(clip, whole[first::4][:8])
    assert len(firsts) > 4
    if not name.startswith(("variable", "fragmented")):
        assert np.array_equal(decoders.video(10, clip="center")(data), whole[45:55])
        assert np.array_equal(decoders.video(1)(data, offset=2 / FPS), whole[2:3])


def test_a_crop_is_the_same_for_all_frames_of_a_clip(folder):
    data = film("h264.mp4", folder)
    for crop in ("center", "random"):
        random.seed(1)
        clip = decoders.video(3, (16, 32), crop=crop)(data, offset=1)
        for number, frame in enumerate(clip):
            random.seed(1)
            alone = decoders.video(1, (16, 32), crop=crop)(data, offset=1 + number / FPS)
            assert np.array_equal(frame, alone[0])
        assert not np.array_equal(clip, decoders.video(3, (16, 32))(data, offset=1))


@pytest.mark.parametrize("name", ["faststart.mp4", "h264.mkv", "h264.mp4"])
def test_a_clip_of_the_lost_part_of_a_truncated_video_is_an_error(name, folder):
    data = film(name, folder)
    for offset in (1.4, 3):
        with pytest.raises(DecodeError, match="truncated"):
            decoders.video(30)(data[: len(data) // 2], offset=offset)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: decoders.audio(clip="random"), "needs a duration"),
        (lambda: decoders.audio(duration=0), "duration must be more than 0"),
        (lambda: decoders.audio(duration=1, clip=True), "clip must be"),
        (lambda: decoders.audio()(b"x", offset=-1), "offset must be 0 or more"),
        (lambda: decoders.audio()(b"x", offset=float("nan")), "offset must be 0 or more"),
        (lambda: decoders.audio()(b"x", offset="1.5"), "offset must be a number"),
        (lambda: decoders.video(clip="random"), "needs frames"),
        (lambda: decoders.video(4, crop="center"), "needs a size"),
        (lambda: decoders.video(4, stride=0), "stride must be at least 1"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
