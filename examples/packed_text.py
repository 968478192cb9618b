"""Train a small language model by steps on two corpora, tokenised and packed as they are read.

    python examples/packed_text.py [--tokenizer NAME] [WEB CODE]

WEB and CODE name shards whose records each have a "text", such as 's3://bucket/web/*.parquet' and
's3://bucket/code/*.jsonl.zst'. Without them, a few are generated. Training stops at a checkpoint,
and resumes from it with other weights. Needs transformers.
"""

import argparse
import gzip
import json
import random
import tempfile

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import asyncload

CONTEXT, BATCH_SIZE, STEPS = 64, 8, 40
WORDS = {
    "web": ["rain", "falls", "on", "the", "quiet", "harbour", "while", "boats", "sleep"],
    "code": ["def", "f", "(", "x", ")", ":", "return", "+", "1"],
}


def generate(folder):
    for name, words in WORDS.items():
        for shard in range(8):
            with gzip.open(f"{folder}/{name}-{shard}.jsonl.gz", "wt") as file:
                for length in range(100):
                    text = " ".join(random.choices(words, k=length))
                    print(json.dumps({"text": text}), file=file)
    return [f"{folder}/{name}-*.jsonl.gz" for name in WORDS]


def new_model(tokenizer):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    # Without a cache, the model keeps a sequence's documents apart by their position_ids.
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, use_cache=False, **sizes)
    return LlamaForCausalLM(config)


def train(patterns, weights, tokenizer, checkpoint, resume=False):
    """Take `STEPS` steps, and save the model with the place in each corpus."""
    backend, end_of_text = tokenizer.backend_tokenizer, tokenizer.eos_token_id

    def encode(record):  # in a worker, which needs only the backend and so starts sooner
        if len(record["text"]) < 20:
            return None  # leaves the document out
        return [*backend.encode(record["text"]).ids, end_of_text]

    corpora = [asyncload.stream(pattern, asyncload.pack(encode, CONTEXT)) for pattern in patterns]
    mixture = asyncload.mix(corpora, weights)
    model = new_model(tokenizer)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    with asyncload.AsyncDataset(mixture, batch_size=BATCH_SIZE, shuffle=True, steps=STEPS) as data:
        parts = {"model": model, "optimizer": optimizer, "data": data}
        if resume:
            for name, state in torch.load(checkpoint).items():
                parts[name].load_state_dict(state)
        for batch in data:
            loss = model(**batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
        drawn = [corpus.samples for corpus in data.stats().drawn]
        print(f"weights {weights}: loss {loss.item():.2f}, sequences so far {drawn}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("patterns", nargs="*")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a name or a folder")
    args = parser.parse_args()
    if len(args.patterns) not in (0, 2):
        parser.error("give two patterns, or none")
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        patterns, checkpoint = args.patterns or generate(scratch), f"{scratch}/checkpoint.pt"
        train(patterns, [4, 1], tokenizer, checkpoint)
        train(patterns, [1, 1], tokenizer, checkpoint, resume=True)
