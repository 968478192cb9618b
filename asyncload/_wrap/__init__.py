"""Concurrent reads for a map-style dataset that opens its own files.

dataset.py    the training process: `wrap`, and DataLoader's attributes
producer.py   a worker: it runs each sample once, alone, on the real dataset
scout.py      a scout: it runs coming samples, only to name their files; sandbox.py confines it
hooks.py      `open`, `stat` and listings; libraries.py and clients.py adapt other ways to read
access.py     where all those calls go: to the I/O process, which may have the answer waiting
"""
