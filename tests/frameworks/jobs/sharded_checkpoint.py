"""Ranks that save with torch.distributed.checkpoint and are killed, and fewer that resume."""

import itertools
import os
import signal
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import asyncload
from tests.frameworks.jobs.common import blend, dataset, folder, report

GLOBAL_BATCH, SAVED_AT, STEPS = 8, 30, 36


def sources():
    yield "streams", blend()
    halves = [asyncload.files(f"{folder()}/samples/{digits}*.txt") for digits in ("[01]", "[234]")]
    yield "files", asyncload.mix(halves, [3, 1], num_samples=GLOBAL_BATCH * 20)


def main(stage):
    dist.init_process_group("gloo")
    for name, source in sources():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        size, steps = GLOBAL_BATCH // dist.get_world_size(), []
        with dataset(source, batch_size=size, num_workers=0) as data:
            state = {"model": model, "data": data}
            if stage == "resumed":
                dcp.load(state, checkpoint_id=folder() / name)
                report(f"{name}-loaded", data.state_dict())
            batches = (batch for _ in itertools.count() for batch in data)
            for batch in itertools.islice(batches, STEPS - SAVED_AT * (stage == "resumed")):
                model(batch[:, None].float()).mean().backward()
                steps.append(batch.tolist())
                if len(steps) == SAVED_AT:
                    dcp.save(state, checkpoint_id=folder() / name)
        report(f"{name}-{stage}", steps)
    dist.barrier()
    if stage == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
