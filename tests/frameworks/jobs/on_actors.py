"""Training processes that decode on a running Ray cluster."""

import os
import sys
import time

import ray

from asyncload.integrations import RayWorkers
from tests.frameworks.jobs.common import dataset, folder, report


def epoch(data):
    with data:
        batches = list(data)
    ids = [n for batch in batches for n in batch[0].tolist()]
    report("actors", {"ids": ids, "parents": [*{p for b in batches for p in b[1].tolist()}]})


def remote_dataset(decode=lambda data: (int(data), os.getppid())):
    return dataset(decode=decode, decode_on=RayWorkers(1, local=False))


def ray_train():
    """The dataset is built on the driver. Ray Train's workers have a placement group."""
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    TorchTrainer(
        lambda config: epoch(config["data"]),
        train_loop_config={"data": remote_dataset()},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(folder() / "ray")),
    ).fit()


def stuck():
    """Waits to be killed, with a worker deep in user code."""
    marker = folder() / "stuck"
    list(remote_dataset(lambda _: marker.touch() or time.sleep(600)))


if __name__ == "__main__":
    # Ray Train's own workers need these. Our actors are told the path anyway.
    shipped = ("PYTHONPATH", "JOB_FOLDER", "GLOO_SOCKET_IFNAME") * (sys.argv[1] == "ray_train")
    ray.init(address="auto", runtime_env={"env_vars": {name: os.environ[name] for name in shipped}})
    if sys.argv[1] == "torchrun":
        left_open = remote_dataset()
        next(iter(left_open))
        epoch(remote_dataset())
    else:
        {"ray_train": ray_train, "stuck": stuck}[sys.argv[1]]()
