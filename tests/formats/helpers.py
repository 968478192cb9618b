"""Workers import the tests that use this, so it imports torch only when it must."""

import io
import sys
import tarfile
import zipfile

import numpy as np

from asyncload._sources.file import files_in, fill


def read_all(source):
    """What `decode` would get for each item of a local source, by both routes to it."""
    samples = []
    for index, item in enumerate(source):
        spans = source._table.span_table().spans([index], (0, 0))[0]
        assert [span[:3] for span in spans] == [file._span()[:3] for file in files_in(item)]
        payloads = []
        for url, start, length, *_ in spans:
            with open(url, "rb") as file:
                file.seek(start)
                payloads.append(file.read(length))
        samples.append(source._table.filled(index, (0, 0), payloads))
        assert bits(samples[-1]) == bits(fill(item, payloads))
    return samples


def bits(value):
    """A form in which nests of arrays and tensors compare exactly, NaNs included."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().reshape(-1))
        data = flat.view(torch.uint8).numpy().tobytes() if value.numel() else b""
        return str(value.dtype).removeprefix("torch."), tuple(value.shape), data
    if isinstance(value, np.ndarray):
        native = value.astype(value.dtype.newbyteorder("="))
        return str(native.dtype), value.shape, native.tobytes()
    if isinstance(value, dict):
        return {key: bits(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [bits(part) for part in value]
    return value


def written(save, *args, **options):
    out = io.BytesIO()
    save(out, *args, **options)
    return out.getvalue()


def saved(value, **options):
    import torch

    return written(lambda out: torch.save(value, out, **options))


def tar_of(members, **options):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, **({"mode": "w"} | options)) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def zip_of(members, method=zipfile.ZIP_DEFLATED, comment=b"", stream=False, zip64=False):
    out = _Pipe() if stream else io.BytesIO()
    with zipfile.ZipFile(out, "w", method) as archive:
        archive.comment = comment
        for name, data in members:
            with archive.open(name, "w", force_zip64=zip64) as member:
                member.write(data)
    return out.getvalue()


class _Pipe(io.BytesIO):
    """Makes zipfile put sizes after the data."""

    def seek(self, *args):
        raise OSError("not seekable")


def put(folder, name, data):
    path = folder / name
    path.write_bytes(data)
    return path
