"""Train a language model on compressed JSON Lines, tokenised and packed as they are read.

    python examples/packed_text.py [PATTERN]

PATTERN names shards, such as 's3://bucket/*.jsonl.zst', whose lines each have a "text". Without it,
a few are generated. Tokens here are bytes: put your own tokenizer in `tokenise`.
"""

import gzip
import json
import random
import sys
import tempfile

import numpy as np
import torch
from torch import nn

import asyncload

CONTEXT, END_OF_TEXT = 128, 256
WORDS = ["rain", "falls", "on", "the", "quiet", "harbour", "while", "boats", "sleep"]


def generate(folder):
    for shard in range(8):
        with gzip.open(f"{folder}/{shard}.jsonl.gz", "wt") as file:
            for length in range(100):
                print(json.dumps({"text": " ".join(random.choices(WORDS, k=length))}), file=file)
    return f"{folder}/*.jsonl.gz"


def tokenise(text):
    return [*text.encode(), END_OF_TEXT]


def pack(file):
    """Drop short documents, join the rest, and cut them into sequences. Runs once for a shard."""
    tokens = []
    for line in filter(bytes.strip, file):
        if len(text := json.loads(line)["text"]) >= 20:
            tokens += tokenise(text)
        while len(tokens) > CONTEXT:
            yield np.array(tokens[: CONTEXT + 1], np.int32)
            del tokens[:CONTEXT]


def main(pattern):
    sequences = asyncload.records(pattern, read=pack, counts="estimate")
    model = nn.Embedding(END_OF_TEXT + 1, END_OF_TEXT + 1)  # the next token, from the last alone
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    with asyncload.AsyncDataset(sequences, batch_size=32, shuffle=True) as train:
        for epoch in range(2):
            for tokens in train:
                scores = model(tokens[:, :-1]).flatten(0, 1)
                loss = nn.functional.cross_entropy(scores, tokens[:, 1:].flatten().long())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            print(f"epoch {epoch}: loss {loss.item():.2f}")
        print(train.stats())


if __name__ == "__main__":
    if len(sys.argv) > 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else generate(scratch))
