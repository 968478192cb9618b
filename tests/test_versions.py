"""What fails on releases just below the bounds in pyproject.toml. `make test-oldest` runs it."""

import io

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import asyncload


def first_batch(source):
    with asyncload.AsyncDataset(source, batch_size=2, shuffle=False, num_workers=1) as dataset:
        return next(iter(dataset))


def test_uint16_tokens_are_batched(tmp_path):
    np.arange(60_000, 60_008, dtype=np.uint16).tofile(tmp_path / "tokens.bin")
    batch = first_batch(asyncload.arrays(tmp_path / "tokens.bin", dtype="uint16", window=2))
    assert batch.dtype == torch.uint16
    assert batch.long().tolist() == [[60_000, 60_001], [60_002, 60_003]]


def test_parquet_blocks_are_read(tmp_path):
    pq.write_table(pa.table({"n": range(8)}), tmp_path / "rows.parquet", row_group_size=4)
    assert first_batch(asyncload.records(tmp_path / "rows.parquet"))["n"].tolist() == [0, 1]


def plain_video(container, codec, yuv, **colour):
    """Ten frames whose Y, U and V are these numbers throughout."""
    planes = np.repeat(np.array(yuv, np.uint8), [64 * 64, 32 * 32, 32 * 32]).reshape(96, 64)
    out = io.BytesIO()
    with av.open(out, "w", container) as file:
        stream = file.add_stream(codec, 25, width=64, height=64, pix_fmt="yuv420p")
        for name, value in colour.items():
            setattr(stream.codec_context, name, value)
        for _ in range(10):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        file.mux(stream.encode())
    return out.getvalue()


@pytest.mark.parametrize(
    ("container", "codec", "yuv", "colour"),
    [
        ("mp4", "libx264", (71, 111, 204), {"colorspace": 1}),  # BT.709
        ("mp4", "libx264", (81, 99, 213), {"color_range": 2}),  # full range
        ("mpeg", "mpeg2video", (85, 103, 203), {}),
        ("flv", "flv", (85, 103, 203), {}),
    ],
)
def test_video_has_its_true_colours(container, codec, yuv, colour):
    frames = asyncload.decoders.video(2)(plain_video(container, codec, yuv, **colour))
    red_green_blue = np.asarray(frames).mean(axis=(0, 2, 3))
    assert red_green_blue == pytest.approx([200, 30, 30], abs=4)
