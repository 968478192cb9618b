"""The I/O process, which schedules reads and decodes."""
