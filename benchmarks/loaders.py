"""The contestants. Each takes a `Job` and its settings, and returns a function that builds it.

Imports and the list of keys come before the clock starts; building the loader comes after.
Grain's workers import this module, so it leaves torch to the functions that need it.
"""

import asyncio
import functools
import os

import numpy as np

from benchmarks import data, work
from benchmarks.job import Job


def items(job: Job):
    """A `Source` of `(File, index)`."""
    import asyncload

    files = list(asyncload.files(job.folder))
    return asyncload.Source([(item, index) for index, item in enumerate(job.grouped(files))])


def ours(job: Job, **options):
    from asyncload import AsyncDataset

    options |= {"batch_size": job.batch_size, "shuffle": True}
    return functools.partial(AsyncDataset, items(job), job.function, **options)


def _path_dataset(job: Job, listed: int):
    """With `listed` it also holds a list of that many paths and labels, as `ImageFolder` does."""
    dataset = work.PathDataset(job.grouped(job.urls()), job.decode)
    dataset.samples = [(f"{job.folder}/{index:09d}.jpg", index % 1000) for index in range(listed)]
    return dataset


def _tensor_dataset(job: Job):
    import torch

    distinct = np.stack([job.sample(index) for index in range(job.files.distinct)])
    indices = torch.arange(job.count)
    return torch.utils.data.TensorDataset(torch.tensor(distinct)[indices % len(distinct)], indices)


def tensors(job: Job, workers: int):
    return _torch_loader(job, _tensor_dataset(job), workers)


def wrapped(job: Job, boto: bool = False, in_memory: bool = False, listed: int = 0, **options):
    from asyncload import wrap

    if in_memory:
        dataset = _tensor_dataset(job)
    else:
        dataset = _boto_dataset(job) if boto else _path_dataset(job, listed)
    return functools.partial(wrap, dataset, batch_size=job.batch_size, shuffle=True, **options)


def _torch_loader(job: Job, dataset, workers: int, epochs: bool = False):
    from torch.utils.data import DataLoader

    order = {"shuffle": True} if epochs else {"sampler": job.order()}
    return lambda: DataLoader(
        dataset, job.batch_size, num_workers=workers, persistent_workers=workers > 0, **order
    )


def paths(job: Job, workers: int, epochs: bool = False, listed: int = 0):
    return _torch_loader(job, _path_dataset(job, listed), workers, epochs)


class _Objects:
    """A map-style dataset over keys. Subclasses make their client in the process that reads."""

    def __init__(self, job: Job) -> None:
        self.bucket, self.decode, self.keys = job.bucket, job.function, job.grouped(job.keys())

    def __len__(self) -> int:
        return len(self.keys)

    def __repr__(self) -> str:
        return self.bucket

    def __getitem__(self, index: int):
        return self.decode(self.fetch(index))

    def fetch(self, index: int):
        key = self.keys[index]
        return self.get(key) if isinstance(key, str) else [self.get(k) for k in key], index


class Boto3Objects(_Objects):
    @functools.cached_property
    def client(self):
        import boto3

        return boto3.client("s3")

    def get(self, key: str) -> bytes:
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()


class ObstoreObjects(_Objects):
    @functools.cached_property
    def store(self):
        from obstore.store import S3Store

        return S3Store(self.bucket, client_options={"allow_http": True})

    def get(self, key: str):
        return self.store.get(key).bytes()

    async def fetch_async(self, index: int):
        return await (await self.store.get_async(self.keys[index])).bytes_async(), index

    async def gather(self, indices: list[int]) -> list:
        return await asyncio.gather(*map(self.fetch_async, indices))


class GatheredObjects(ObstoreObjects):
    @functools.cached_property
    def loop(self):
        return asyncio.new_event_loop()

    def __getitems__(self, indices: list[int]) -> list:
        return [self.decode(item) for item in self.loop.run_until_complete(self.gather(indices))]


def _boto_dataset(job: Job):
    import boto3

    # Forked workers inherit the parsed service model, which spares each of them 0.2 s.
    boto3.client("s3")
    return Boto3Objects(job)


def boto(job: Job, workers: int, epochs: bool = False):
    return _torch_loader(job, _boto_dataset(job), workers, epochs)


def gather(job: Job, workers: int):
    import obstore  # noqa: F401

    return _torch_loader(job, GatheredObjects(job), workers)


def _stack(samples: list) -> tuple:
    return np.stack([array for array, _ in samples]), np.array([index for _, index in samples])


def spdl(job: Job, reads: int = 0, gathers: int = 0, threads: int = 2, subprocess: bool = False):
    """In completion order, which is SPDL's default and its fastest."""
    from spdl.pipeline import PipelineBuilder, run_pipeline_in_subprocess
    from torch.utils.data import default_collate

    def decode(items: list):  # a batch at a time, as each hop to a thread costs much
        collate = default_collate if subprocess else _stack  # tensors cross in shared memory
        return collate([job.function(item) for item in items])

    objects, size = ObstoreObjects(job), job.batch_size
    builder = PipelineBuilder().add_source(job.order())
    if gathers:  # several batches' reads at once, at less cost a read
        builder = builder.aggregate(size).pipe(objects.gather, concurrency=gathers)
    else:
        builder = builder.pipe(objects.fetch_async, concurrency=reads).aggregate(size)
    builder = builder.pipe(decode, concurrency=threads).add_sink(8)
    if subprocess:
        return lambda: run_pipeline_in_subprocess(builder.get_config(), num_threads=threads + 1)

    def batches():
        with (pipeline := builder.build(num_threads=threads + 1)).auto_stop():
            yield from pipeline

    return batches


def grain(job: Job, threads: int, workers: int = 0):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    dataset = grain.MapDataset.source(ObstoreObjects(job)).shuffle(seed=0).repeat()
    reading = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    batches = dataset.to_iter_dataset(reading).batch(job.batch_size)
    if workers:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers))
    return lambda: batches


def litdata(job: Job, workers: int, **options):
    from litdata.raw.dataset import StreamingRawDataset
    from litdata.raw.indexer import BaseIndexer, FileMetadata
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no option for this
    size = round(job.files.mean_size())

    class Listed(BaseIndexer):
        def discover_files(self, *_):
            return [FileMetadata(url, size) for url in job.urls()]

        build_or_load_index = discover_files

    class Decoded(StreamingRawDataset):
        def __getitems__(self, indices):
            return list(map(job.function, zip(super().__getitems__(indices), indices, strict=True)))

    cache = str(data.ROOT.parent / "litdata")
    return _torch_loader(job, Decoded(job.folder, cache, indexer=Listed(), **options), workers)


def connector(job: Job, workers: int):
    from s3torchconnector import S3ClientConfig, S3MapDataset

    dataset = S3MapDataset.from_objects(
        job.urls(),
        region=os.environ["AWS_REGION"],
        endpoint=os.environ["AWS_ENDPOINT_URL"],
        transform=lambda reader: job.function((reader.read(), _number(reader.key))),
        s3client_config=S3ClientConfig(force_path_style=True),
    )
    return _torch_loader(job, dataset, workers)


def _number(path: str) -> int:
    return int(os.path.basename(path).partition(".")[0])


def webdataset(job: Job, workers: int):
    """Shuffles shards, then samples through a buffer: not a global shuffle."""
    import webdataset
    from torch.utils.data import DataLoader, default_collate

    shards = data.FILES[f"{job.bucket}-tar"]
    folder = f"{os.environ['AWS_ENDPOINT_URL']}/{shards.bucket}"

    def decode(sample):
        index = _number(sample["__url__"]) * data.SHARD + int(sample["__key__"])
        return job.function((sample[job.files.suffix[1:]], index))

    urls = [f"{folder}/{shards.key(index)}" for index in range(shards.count)]
    dataset = webdataset.WebDataset(urls, shardshuffle=len(urls), detshuffle=True, seed=0)
    dataset = dataset.shuffle(1000).map(decode).batched(job.batch_size, collation_fn=None)
    return lambda: DataLoader(dataset, None, num_workers=workers, collate_fn=default_collate)
