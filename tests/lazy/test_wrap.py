"""Under `wrap`, reads of large files overlap too."""

import functools
import io
import os

import h5py
import numpy as np
import pytest
import soundfile

from asyncload._wrap.access import WHOLE_LIMIT
from tests.wrap.support import Calls, samples

STEP = WHOLE_LIMIT // 64 + 4096
VALUES = np.arange(64, dtype=np.int16).repeat(STEP // 2)


def test_samples_that_open_their_own_handles_overlap(s3, capfd):
    soundfile.write(out := io.BytesIO(), VALUES, 16000, format="WAV")
    url = s3.put("large.wav", out.getvalue())

    def get(self, index):
        with open(url, "rb") as file:
            return int(soundfile.read(file, 9, index * STEP // 2 + 99, dtype="int16")[0][0])

    s3.set(latency_ms=150)
    assert samples(Calls(get, 64), s3, num_workers=1) == list(range(64))
    assert s3.stats()["peak_in_flight"] >= 16
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kind", ["shared", "h5py"])
def test_so_may_a_shared_handle_or_a_library_with_a_lock(kind, s3):
    with h5py.File(out := io.BytesIO(), "w") as file:
        file["x"] = VALUES
        start = file["x"].id.get_offset()
    url, handles = s3.put("large.h5", out.getvalue()), {}
    cached = functools.partial(handles.setdefault, "file")

    def get(self, index):
        if kind == "h5py":
            with open(url, "rb") as file, h5py.File(file) as opened:
                return int(opened["x"][index * STEP // 2])
        file = handles.get("file") or cached(open(url, "rb"))  # noqa: SIM115
        file.seek(start + index * STEP, os.SEEK_SET)
        return file.read(1)[0]

    s3.set(latency_ms=150)
    assert samples(Calls(get, 64), s3, num_workers=1) == list(range(64))
    assert s3.stats()["peak_in_flight"] >= 8
