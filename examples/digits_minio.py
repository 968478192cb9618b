"""Upload scikit-learn's digits to MinIO as PNG files, then train from s3:// through the cache.

    minio server /tmp/minio --address 127.0.0.1:9000 &
    export AWS_ACCESS_KEY_ID=minioadmin AWS_SECRET_ACCESS_KEY=minioadmin
    python examples/digits_minio.py

Run it again and every image comes from the cache. Needs boto3 and scikit-learn for the upload.
"""

import argparse
import contextlib
import io
from concurrent.futures import ThreadPoolExecutor

import boto3
import numpy as np
import torch
from PIL import Image
from torch import nn

import asyncload


def upload(endpoint, bucket):
    client = boto3.client("s3", endpoint_url=endpoint)
    with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou):
        client.create_bucket(Bucket=bucket)
    if client.list_objects_v2(Bucket=bucket, Prefix="digits/uploaded")["KeyCount"]:
        return
    from sklearn.datasets import load_digits

    def put(index, pixels, label):
        Image.fromarray((pixels * 15).astype(np.uint8)).save(png := io.BytesIO(), "PNG")
        key = f"digits/{'val' if index % 5 == 0 else 'train'}/{label}/{index:04d}.png"
        client.put_object(Bucket=bucket, Key=key, Body=png.getvalue())

    digits = load_digits()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(put, range(len(digits.target)), digits.images, digits.target))
    client.put_object(Bucket=bucket, Key="digits/uploaded", Body=b"")


def decode(item):
    data, label = item
    return np.asarray(Image.open(io.BytesIO(data)), np.float32).ravel() / 255, label


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--endpoint", default="http://127.0.0.1:9000")
    parser.add_argument("--bucket", default="asyncload-example")
    parser.add_argument("--cache-dir", default="~/.cache/asyncload-example")
    args = parser.parse_args()
    upload(args.endpoint, args.bucket)

    def dataset(split, shuffle):
        url, options = f"s3://{args.bucket}/digits/{split}", {"endpoint_url": args.endpoint}
        source = asyncload.image_folder(url, storage_options=options)
        return asyncload.AsyncDataset(
            source, decode, batch_size=32, shuffle=shuffle, cache_dir=args.cache_dir
        )

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with dataset("train", shuffle=True) as train, dataset("val", shuffle=False) as val:
        for epoch in range(6):
            for images, labels in train:
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            with torch.no_grad():
                right = torch.cat([model(images).argmax(1) == labels for images, labels in val])
            print(f"epoch {epoch}: {right.float().mean():.1%} of held-out images right")
        print(train.stats())
        print(f"objects fetched: {train.stats().cache_misses + val.stats().cache_misses}")


if __name__ == "__main__":
    main()
