"""Ray Train, with the dataset built on the driver and sent to the workers."""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import ray
import ray.train
from ray.train.torch import TorchTrainer

from tests.frameworks.jobs.common import dataset, folder, records
from tests.frameworks.jobs.ddp import train


def loop(config):
    with config["data"] as data, config["rows"] as rows:
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as path:
                state = json.loads(Path(path, "data.json").read_text())
            train(data, "after", state=state[0])
            train(rows, "after-records", state=state[1])
            return
        state = [train(data, "before", stop_at=8), train(rows, "before-records", stop_at=8)]
        with tempfile.TemporaryDirectory() as path:
            Path(path, "data.json").write_text(json.dumps(state))
            first = ray.train.get_context().get_world_rank() == 0
            ray.train.report({}, ray.train.Checkpoint.from_directory(path) if first else None)
        ray.train.get_all_reported_checkpoints()
        raise RuntimeError("a failure in the second epoch, for Ray to recover from")


if __name__ == "__main__":
    # Ray's API server asks cloud metadata services where it is, even with the dashboard and the
    # usage statistics off. Training does not need it.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            address="local",
            num_cpus=3,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=100_000_000,
            _node_ip_address="127.0.0.1",
            _temp_dir=sys.argv[1],
        )
    TorchTrainer(
        loop,
        train_loop_config={
            "data": dataset("s3://data/train", cache_dir=folder() / "cache"),
            "rows": dataset(records(), num_workers=0),
        },
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            storage_path=str(folder() / "ray"),
            failure_config=ray.train.FailureConfig(max_failures=1),
        ),
    ).fit()
    ray.shutdown()
