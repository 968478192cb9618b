"""The decode processes: the only helpers that run user code."""
