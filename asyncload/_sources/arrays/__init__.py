"""The rows of array files, read by byte range."""

from asyncload._sources.arrays.source import arrays

__all__ = ["arrays"]
