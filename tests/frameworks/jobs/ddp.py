"""A plain DistributedDataParallel loop, killed in its second epoch and resumed."""

import json
import os
import signal
import sys

import torch
import torch.distributed as dist

from tests.frameworks.jobs.common import dataset, folder, records, refusal, report


def train(data, name, *, state=None, stop_at=None):
    """Returns the dataset's state after `stop_at` steps, or `None` if three epochs end first."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    if state:
        data.load_state_dict(state)
    steps = []
    for epoch in range(state["epoch"] if state else 0, 3):
        data.set_epoch(epoch)
        for batch in data:
            optimizer.zero_grad()
            model(batch[:, None].float()).mean().backward()
            optimizer.step()
            steps.append([epoch, batch.tolist()])
            report(name, steps)
            if len(steps) == stop_at:
                return data.state_dict()
    return None


def disagree(**options):
    with dataset(num_workers=0, **options) as data:
        message = refusal(lambda: list(data))
        dist.barrier()
        # A rank that came first and gave up waiting hears of it at its next pass.
        return message or refusal(lambda: list(data))


def main(stage):
    dist.init_process_group("gloo")
    rank, checkpoint = dist.get_rank(), folder() / "state.json"
    data = dataset("s3://data/train", cache_dir=folder() / "cache")
    rows = dataset(records(), num_workers=0)
    if stage == "killed":
        report("seeds", disagree(seed=rank))
        report("sources", disagree(source=str(folder() / "samples" / f"{rank}*.txt")))
        if rank == 0:
            next(iter(data))
        state = [train(data, "killed", stop_at=8), train(rows, "killed-records", stop_at=8)]
        report("state", state)
        if rank == 0:
            checkpoint.write_text(json.dumps(state))
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    state = json.loads(checkpoint.read_text())
    with data, rows:
        train(data, "resumed", state=state[0])
        train(rows, "resumed-records", state=state[1])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
