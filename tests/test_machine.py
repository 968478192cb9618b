"""A rank's share of the cores and memory, under each way of starting ranks."""

import os
import subprocess
import sys

import pytest

from asyncload import _machine
from asyncload._ipc.protocol import Share
from asyncload._pipeline.sizing import Budget

TORCHRUN = {"LOCAL_WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "none"}
ONE_TASK = {"SLURM_NTASKS": "2", "SLURM_NNODES": "2"}
FOUR_TASKS = {"SLURM_NTASKS": "8", "SLURM_NNODES": "2"}
CPUSET = {"sys/fs/cgroup/cpuset.cpus.effective": "0-15,64-78,100\n", "proc/self/cgroup": "0::/"}
CPUSET_V1 = {"sys/fs/cgroup/cpuset/cpuset.effective_cpus": "0-31", "proc/self/cgroup": "3:cpuset:/"}


@pytest.mark.parametrize(
    ("variables", "files", "launcher", "mask", "expected"),
    [
        (TORCHRUN | ONE_TASK, {}, 32, 32, 8),
        (TORCHRUN | FOUR_TASKS, {}, 32, 32, 8),  # straight from sbatch
        (TORCHRUN, {}, 128, 32, 32),  # each bound to a NUMA node
        (ONE_TASK, {}, 128, 32, 8),
        (FOUR_TASKS, {}, 128, 32, 32),
        (FOUR_TASKS, CPUSET, 32, 8, 8),
        (FOUR_TASKS, CPUSET, 32, 32, 8),  # srun --cpu-bind=none
        ({}, CPUSET, 32, 32, 8),
        ({}, CPUSET_V1, 32, 32, 8),
    ],
)
def test_four_ranks_divide_a_mask_that_they_share(
    tmp_path, monkeypatch, variables, files, launcher, mask, expected
):
    ancestors = {"proc/20/environ": "A=1\0LOCAL_WORLD_SIZE=4", "proc/20/stat": "20 (a) b) S 10 0"}
    for name, text in (ancestors | {"proc/10/environ": "A=1"} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "getppid", lambda: 20)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launcher if pid == 10 else mask))
    found = _machine.cpus(4, tmp_path)
    monkeypatch.undo()
    assert found == expected


def test_the_launcher_is_found_from_a_ranks_helper():
    helper = (
        "import os, pathlib; from asyncload import _machine\n"
        "os.sched_getaffinity = range; print(_machine._launcher_cores(pathlib.Path('/')))"
    )
    rank = ["sh", "-c", '"$@"; true', "-", sys.executable, "-c", helper]
    assert int(subprocess.check_output(rank, env=os.environ | TORCHRUN)) == os.getpid()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"NTASKS": "8", "NNODES": "2"}, 4),
        ({"NTASKS": "8", "NTASKS_PER_NODE": "4"}, 4),
        ({"NTASKS": "11", "NNODES": "3", "TASKS_PER_NODE": "4(x2),3", "NODEID": "1"}, 4),
        ({"NTASKS": "11", "NNODES": "3", "TASKS_PER_NODE": "4(x2),3", "NODEID": "2"}, 3),
    ],
)
def test_slurms_tasks_on_this_machine(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert _machine.slurm_tasks_here() == expected


@pytest.mark.parametrize("pipelines", [1, 3, 16])
def test_every_pipeline_of_every_rank_has_a_share_of_one_total(pipelines):
    budgets = [Budget(None, _machine.memory(8)) for _ in range(8 * pipelines)]
    for number, budget in enumerate(budgets):
        budget.set_share(Share(number % pipelines, pipelines))
        budget.saw_raw(1 << 40)
        budget.expect(32)
    assert sum(budget.memory for budget in budgets) == pytest.approx(_machine.memory())
    assert sum(budget.limit for budget in budgets) == pytest.approx(_machine.memory() / 8)
