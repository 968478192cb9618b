"""Sounds whose headers cannot be trusted, and formats that only FFmpeg reads."""

import io
import sys

import av
import numpy as np
import pytest
import soundfile

from asyncload import DecodeError, decoders
from tests.formats.helpers import written

RATE = 48000
# A dense start makes an estimate from the first frames of a variable-rate MP3 far too short.
SIGNAL = np.concatenate(
    [np.random.default_rng(0).uniform(-0.5, 0.5, RATE), 0.03 * np.sin(np.arange(3 * RATE) * 0.07)]
).astype(np.float32)
ID3V1 = b"TAG" + b"\xff\xfb title".ljust(125, b"\0")


def by_ffmpeg(form, codec, variable_rate=False, **options):
    out = io.BytesIO()
    with av.open(out, "w", format=form, options=options) as container:
        stream = container.add_stream(codec, rate=RATE, layout="mono")
        if variable_rate:
            stream.codec_context.qscale = True
            stream.codec_context.options = {"global_quality": "472"}
        frame = av.AudioFrame.from_ndarray(SIGNAL[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return out.getvalue()


def by_libsndfile(form, **options):
    return written(soundfile.write, SIGNAL, RATE, format=form, **options)


def wav_stating(size):
    wav = by_libsndfile("WAV")
    return b"".join(
        [
            wav[:4],
            (36 + size).to_bytes(4, "little"),
            wav[8:40],
            size.to_bytes(4, "little"),
            wav[44:],
        ]
    )


def flac_stating(samples):
    flac = by_libsndfile("FLAC")
    return flac[:22] + samples.to_bytes(4) + flac[26:]


# How to make each, and how many times it holds the signal.
NEED_FFMPEG = {
    "variable-rate mp3": (lambda: by_ffmpeg("mp3", "libmp3lame", True, write_xing="0"), 1),
    "mp3 in wav": (lambda: by_ffmpeg("wav", "libmp3lame", True), 1),
    "mp3 in padded wav": (lambda: by_ffmpeg("wav", "libmp3lame", True) + bytes(1), 1),
    "joined mp3s": (lambda: by_ffmpeg("mp3", "libmp3lame", True) * 2, 2),
    "joined oggs": (lambda: by_libsndfile("OGG") + by_libsndfile("OGG"), 2),
    "wav never closed": (lambda: wav_stating(0), 1),
    "wav understated": (lambda: wav_stating(1000), 1),
    "flac of no length": (lambda: flac_stating(0), 1),
    "flac understated": (lambda: flac_stating(RATE), 1),
    "m4a": (lambda: by_ffmpeg("ipod", "aac"), 1),
    "alac": (lambda: by_ffmpeg("ipod", "alac"), 1),
    "aac": (lambda: by_ffmpeg("adts", "aac"), 1),
    "webm": (lambda: by_ffmpeg("webm", "libopus"), 1),
}


@pytest.mark.parametrize("name", NEED_FFMPEG)
def test_a_sound_is_read_to_its_end_or_names_what_to_install(name, monkeypatch):
    make, times = NEED_FFMPEG[name]
    found = decoders.audio()(data := make())
    assert found.dtype == np.float32 and found.flags.writeable and len(found) == 1
    assert 0 <= found.shape[1] - times * len(SIGNAL) < times * 3000
    assert found[0, -RATE:-3000].std() == pytest.approx(SIGNAL[-RATE:].std(), rel=0.1)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(DecodeError, match="pip install av"):
        decoders.audio()(data)


@pytest.mark.parametrize(
    ("form", "trailer"),
    [
        *(
            (form, b"")
            for form in ("WAV", "RF64", "W64", "AIFF", "AU", "CAF", "FLAC", "OGG", "MP3")
        ),
        ("WAV", b"LIST" + (9000).to_bytes(4, "little") + b"\x80" * 9000),
        ("AIFF", b"ID3 " + (9000).to_bytes(4) + b"\x80" * 9000),
        ("WAV", b"ID3\x03" + b"\x80" * 9000),
        ("WAV", bytes(9000)),
        ("WAV", ID3V1),
        ("MP3", ID3V1),
        ("MP3", b"APETAGEX" + b"\xff\xfb" * 9000),
    ],
    ids=lambda value: value[:4],
)
def test_tags_and_padding_are_not_taken_for_sound(form, trailer, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert decoders.audio()(by_libsndfile(form) + trailer).shape == (1, len(SIGNAL))


def test_a_false_length_that_ffmpeg_also_believes_is_refused():
    aiff = by_libsndfile("AIFF")
    at = aiff.index(b"SSND") + 4
    with pytest.raises(DecodeError, match="longer than its header says"):
        decoders.audio()(aiff[:at] + (1008).to_bytes(4) + aiff[at + 4 :])


@pytest.mark.parametrize("overstated", [36, 44])
def test_a_wav_that_states_the_files_size_for_its_samples_is_read(overstated):
    data = wav_stating(2 * len(SIGNAL) + overstated)
    assert decoders.audio()(data).shape == (1, len(SIGNAL))


def test_an_mp3_that_counts_one_frame_too_many_is_read():
    mp3 = by_ffmpeg("mp3", "libmp3lame")
    at = mp3.index(b"Info") + 8
    data = mp3[:at] + (int.from_bytes(mp3[at : at + 4]) + 1).to_bytes(4) + mp3[at + 4 :]
    assert 0 <= decoders.audio()(data).shape[1] - len(SIGNAL) <= 1152


@pytest.mark.parametrize("name", ["wav understated", "flac understated", "joined mp3s", "m4a"])
def test_a_clip_is_placed_by_the_true_length(name):
    data = NEED_FFMPEG[name][0]()
    whole = decoders.audio(mono=True)(data)
    found = decoders.audio(mono=True, duration=0.005, clip="center")(data)
    assert np.array_equal(found, whole[(len(whole) - 240) // 2 :][:240])


def test_a_codec_that_cannot_seek():
    assert decoders.audio()(by_libsndfile("WAV", subtype="GSM610")).shape == (1, len(SIGNAL))


def test_a_constant_rate_mp3_needs_no_header_and_no_ffmpeg(monkeypatch):
    data = by_ffmpeg("mp3", "libmp3lame", write_xing="0", id3v2_version="0")
    monkeypatch.setitem(sys.modules, "av", None)
    for trailer in b"", ID3V1:
        assert 0 <= decoders.audio()(data + trailer).shape[1] - len(SIGNAL) < 3000


@pytest.mark.parametrize(
    ("form", "codec", "options"),
    [("ipod", "aac", {}), ("mp4", "aac", {"movflags": "empty_moov"}), ("webm", "libopus", {})],
)
def test_a_cut_file_is_an_error_in_ffmpeg_too(form, codec, options):
    data = by_ffmpeg(form, codec, **options)
    with pytest.raises(DecodeError, match="truncated"):
        decoders.audio()(data[: len(data) // 2])


@pytest.mark.parametrize("rate", [None, 16000])
def test_mono_is_the_mean_of_the_channels(rate):
    stereo = np.stack([SIGNAL, SIGNAL / -2], axis=1)
    data = written(soundfile.write, stereo, RATE, format="WAV", subtype="FLOAT")
    found = decoders.audio(rate, mono=True)(data)
    assert found.dtype == np.float32 and found.shape == (4 * (rate or RATE),)
    np.testing.assert_allclose(found, decoders.audio(rate)(data).mean(axis=0), atol=1e-6)
