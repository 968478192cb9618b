"""The members of tar and zip files, read by byte range."""
