"""Moved to `_migrations`."""

from asyncload._migrations import old_digests as old_digests
