"""Concurrent reads for a map-style dataset that opens its own files.

dataset.py   the training process: `wrap`, and noticing that the dataset has changed
producer.py  a worker: tasks in, samples out
fibers.py    one greenlet and one copy of the dataset for each sample in progress
lasting.py   noticing that samples change the dataset, after which they run one at a time
libraries.py the table of libraries that open files in C
hooks.py     `open`, `stat` and listings, sent to access.py and so to the I/O process
"""
