"""Train on the rows of one big tensor file without ever loading it whole.

    python examples/rows.py [FEATURES_URL LABELS_URL]

Each URL is a .pt, .npy or .safetensors file with a row for each sample; labels are class numbers.
Without them, a small pair is generated.
"""

import sys
import tempfile

import torch
from torch import nn

import asyncload


def generate(folder):
    labels = torch.randint(4, (2000,))
    centres = torch.randn(4, 1, 32)
    torch.save(centres[labels] + torch.randn(2000, 20, 32), f"{folder}/features.pt")
    torch.save(labels, f"{folder}/labels.pt")
    return f"{folder}/features.pt", f"{folder}/labels.pt"


def main(features_url, labels_url):
    with asyncload.AsyncDataset(asyncload.arrays(labels_url), batch_size=4096) as labels:
        classes = 1 + max(int(batch.max()) for batch in labels)
    model = nn.Sequential(nn.Flatten(), nn.LazyLinear(classes))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    rows = asyncload.arrays((features_url, labels_url))
    with asyncload.AsyncDataset(rows, batch_size=500, shuffle=True) as train:
        for epoch in range(3):
            for features, labels in train:
                loss = nn.functional.cross_entropy(model(features.float()), labels.long())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            print(f"epoch {epoch}: loss {loss.item():.3f}")
        print(train.stats())


if __name__ == "__main__":
    if len(sys.argv) not in (1, 3):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(*(sys.argv[1:] or generate(scratch)))
