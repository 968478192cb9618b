"""How the processes exchange messages, memory and code."""
