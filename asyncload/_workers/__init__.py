"""The workers and their fork server: the only helpers that run user code."""
