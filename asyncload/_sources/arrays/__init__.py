"""The rows of array files, read by byte range."""
