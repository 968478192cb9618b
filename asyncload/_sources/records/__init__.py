"""Files that hold many samples each: Parquet, Arrow, JSON Lines, tar, or the user's own."""

from asyncload._sources.records.source import records

__all__ = ["records"]
