"""The members of tar and zip files, read by byte range."""

from asyncload._sources.archives.source import archives

__all__ = ["archives"]
