"""Sources: compact sequences of items that name files."""
