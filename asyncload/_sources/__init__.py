"""Sources: compact sequences of items that name files."""

from asyncload._migrations import add_former_modules

add_former_modules()
