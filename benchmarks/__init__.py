"""Benchmarks. Run `python -m benchmarks --help` from the checkout."""
