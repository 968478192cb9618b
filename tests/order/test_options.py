"""Arguments, and ranks found in the environment."""

import pytest
from torch.utils.data import DistributedSampler

from asyncload import AsyncDataset, AsyncloadError, LengthBatches
from asyncload._order.ranks import count_nodes, local_rank, local_ranks
from tests.order.drive import flat, make, take


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"batch_size": 0}, ValueError, "got 0"),
        ({"batch_size": 2.5}, TypeError, "got 2.5"),
        ({"batch_size": True}, TypeError, "got True"),
        ({"shuffle": "yes"}, ValueError, "got 'yes'"),
        ({"seed": "1"}, TypeError, "got '1'"),
        ({"shard": "no"}, TypeError, "got 'no'"),
        ({"rank": 1}, ValueError, "together"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank=2"),
        ({"sampler": 3}, TypeError, "got 3"),
        ({"sampler": [0], "shuffle": True}, ValueError, "shuffle=True"),
        ({"batch_sampler": [[0]], "batch_size": 4}, ValueError, "batch_size=4"),
        ({"batch_sampler": [[0]], "drop_last": True}, ValueError, "drop_last=True"),
        ({"batch_sampler": [[0]], "sampler": [0]}, ValueError, "sampler="),
        ({"batch_size": None, "drop_last": True}, ValueError, "needs batches"),
        ({"sampler": LengthBatches([1] * 4, 2)}, ValueError, "as batch_sampler="),
        ({"batch_sampler": LengthBatches([1] * 3, 2)}, ValueError, "3 lengths"),
    ],
)
def test_a_bad_argument_is_refused_at_once(options, error, text):
    with pytest.raises(error, match=text):
        make(4, **options)


def test_no_batch_size_plans_single_samples():
    schedule = make(3, batch_size=None)
    assert (schedule.batched, len(schedule), take(schedule)) == (False, 3, [[0], [1], [2]])


def test_an_empty_source_has_no_steps():
    assert (len(make(0)), take(make(0, shuffle=True))) == (0, [])


def test_the_rank_is_found_at_each_use(monkeypatch):
    found, whole, explicit = make(6), make(6, shard=False), make(6, rank=0, world_size=3)
    assert len(found) == 6
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(AsyncloadError, match="RANK is None"):
        len(found)
    monkeypatch.setenv("RANK", "1")
    assert flat(take(found)) == [1, 3, 5]
    assert flat(take(whole)) == [0, 1, 2, 3, 4, 5]
    assert flat(take(explicit)) == [0, 3]


def test_an_undecided_shard_raises_only_with_several_ranks_and_no_sampler(monkeypatch):
    assert len(make(6, shard=None)) == 6
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert flat(take(make(6, shard=None, sampler=[4, 2]))) == [4, 2]
    with pytest.raises(ValueError, match="shard=True"):
        len(make(6, shard=None))


def test_slurm_alone_warns_and_does_not_shard(monkeypatch, caplog):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "3")
    assert len(take(make(6))) == 6
    assert "SLURM started 8 tasks" in caplog.text


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_tasks_with_no_rank_are_refused_unless_told_what_to_read(monkeypatch, paths, variable):
    def count(**options):
        with AsyncDataset(paths, len, batch_size=None, num_workers=0, **options) as data:
            return len(list(data))

    monkeypatch.setenv(variable, "2")
    for options in {}, {"sampler": range(30)}:
        with pytest.raises(AsyncloadError, match=r"started 2 tasks.*shard=False"):
            count(**options)
    assert count(shard=False) == 30
    assert count(rank=1, world_size=2) == count(sampler=DistributedSampler(paths, 2, 1)) == 15
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert count() == 15


def test_a_step_of_one_task_reads_everything_in_silence(monkeypatch, caplog):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    assert len(take(make(6, shard=None))) == 6 and not caplog.text


def test_local_ranks(monkeypatch):
    assert (local_rank(), local_ranks()) == (None, 1)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert (local_rank(), local_ranks()) == (1, 4)


def test_srun_with_a_gpu_for_each_task_is_not_taken_for_a_machine_each(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    for name, value in {"WORLD_SIZE": 8, "RANK": 5, "SLURM_NTASKS": 8, "SLURM_NNODES": 2}.items():
        monkeypatch.setenv(name, str(value))
    assert (local_ranks(), count_nodes(8)) == (4, 2)


def test_node_shuffle_refuses_unequal_machines(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(AsyncloadError, match="same number of ranks"):
        make(9, shuffle="node", rank=0, world_size=3).begin()


def test_a_peek_before_the_launch_leaves_ranks_in_step(monkeypatch):
    peeked, fresh = make(30, shuffle=True), make(30, shuffle=True)
    take(peeked, 1)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    first = take(peeked)
    monkeypatch.setenv("RANK", "1")
    assert sorted(flat(first + take(fresh))) == list(range(30))
