"""Ready-made `decode` functions. Each name here is a factory: call it, and pass on the result."""

from asyncload.decoders._array import array
from asyncload.decoders._audio import audio
from asyncload.decoders._auto import auto
from asyncload.decoders._image import image
from asyncload.decoders._video import video

__all__ = ["array", "audio", "auto", "image", "video"]
