"""Small files of each kind, and the usual way to read one with each library."""

import numpy as np

GRID = np.arange(16).reshape(4, 4)
PIXELS = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)


def write_png(path):
    from PIL import Image

    Image.fromarray(PIXELS).save(path)


def write_wav(path, frames=800):
    import soundfile

    soundfile.write(path, np.arange(frames).astype(np.int16), 8000)


def write_mp4(path):
    import av

    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=32, height=32)
        for _ in range(4):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(PIXELS)))
        container.mux(stream.encode())


def write_h5(path, array=GRID):
    import h5py

    with h5py.File(path, "w") as file:
        file["x"] = array


def write_safetensors(path):
    from safetensors.numpy import save_file

    save_file({"x": GRID}, path)


def write_tif(path, side=32):
    import rasterio

    shape = {"width": side, "height": side, "count": 1, "dtype": "uint8", "tiled": True}
    with rasterio.open(path, "w", "GTiff", **shape) as raster:
        raster.write(np.resize(PIXELS, (1, side, side)))


def write_nifti(path):
    import SimpleITK

    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(PIXELS), path)


def with_imread(path):
    import cv2

    return cv2.imread(path)


def with_video_capture(path):
    import cv2

    return cv2.VideoCapture(path).read()[1]


def with_torchvision(path):
    from torchvision.io import decode_image

    return decode_image(path).numpy()


def with_soundfile(path):
    import soundfile

    return soundfile.read(path, start=400, frames=100)[0]


def with_librosa(path):
    import librosa

    return librosa.load(path, sr=None)[0]


def with_av(path):
    import av

    with av.open(path) as container:
        return next(container.decode()).to_ndarray()


def with_h5py(path):
    import h5py

    with h5py.File(path) as file:
        return file["x"][:4]


def with_safetensors(path):
    from safetensors.numpy import load_file

    return load_file(path)["x"]


def with_rasterio(path):
    import rasterio

    with rasterio.open(path) as raster:
        return raster.read(window=((0, 16), (0, 16)))


def with_itk(path):
    import SimpleITK

    return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))


def with_torchaudio(path):
    import torchaudio

    return torchaudio.load(path)[0].numpy()


def with_torchcodec(path):
    from torchcodec.decoders import VideoDecoder

    return VideoDecoder(path)[2].numpy()


def with_decord(path):
    import decord

    return decord.VideoReader(path, num_threads=1)[2].asnumpy()


WRITERS = {
    "png": write_png,
    "wav": write_wav,
    "mp4": write_mp4,
    "h5": write_h5,
    "safetensors": write_safetensors,
    "tif": write_tif,
    "nii.gz": write_nifti,
}
READERS = {
    "cv2.imread": ("png", with_imread),
    "cv2.VideoCapture": ("mp4", with_video_capture),
    "torchvision": ("png", with_torchvision),
    "soundfile": ("wav", with_soundfile),
    "librosa": ("wav", with_librosa),
    "av": ("mp4", with_av),
    "h5py": ("h5", with_h5py),
    "safetensors": ("safetensors", with_safetensors),
    "rasterio": ("tif", with_rasterio),
    "SimpleITK": ("nii.gz", with_itk),
    "torchaudio": ("wav", with_torchaudio),
    "torchcodec": ("mp4", with_torchcodec),
    "decord": ("mp4", with_decord),
}
# Files of about 48 MB: a name, a writer and a reader of one slice.
SLICES = {
    "soundfile": ("long.wav", lambda path: write_wav(path, 24_000_000), with_soundfile),
    "av": ("long.wav", lambda path: write_wav(path, 24_000_000), with_av),
    "h5py": ("long.h5", lambda path: write_h5(path, np.arange(6_000_000)), with_h5py),
    "rasterio": ("wide.tif", lambda path: write_tif(path, 7000), with_rasterio),
}
