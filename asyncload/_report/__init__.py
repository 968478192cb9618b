"""Statistics, the verdict on what is slow, and the trace."""
