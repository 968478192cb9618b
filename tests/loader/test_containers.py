"""Real limits, set up with namespaces and cgroups where this machine allows that."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.loader.work import run, script, upload


@pytest.mark.slow
def test_a_small_dev_shm_and_read_only_home_and_temp(tmp_path, paths):
    unshare = ["unshare", "--mount"] + ([] if os.geteuid() == 0 else ["--map-root-user"])
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    source = f"""
        import tempfile, torch, asyncload._loader.pipelines
        asyncload._loader.pipelines.LONG_WAIT = 100  # a busy machine is slow to fill these batches
        try:
            print(tempfile.gettempdir())
        except FileNotFoundError:
            print("no temp folder")
        decode = lambda data: torch.full((37_500_000,), data[0], dtype=torch.uint8)
        for collate in (None, torch.utils.data.default_collate):
            options = dict(batch_size=4, collate_fn=collate)
            with asyncload.AsyncDataset({paths[:8]!r}, decode, **options) as d:
                print([batch[:, -1].tolist() for batch in d])
    """
    setup = """set -e; mount -t tmpfs -o size=64m tmpfs /dev/shm
        for folder in /tmp /var/tmp "$HOME"; do
            mount --bind "$folder" "$folder"; mount -o remount,bind,ro "$folder"
        done
        cd /proc; unset TMPDIR; exec "$@" """
    # torch imports dill if it is installed, and dill cannot be imported with no temp folder.
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['dill'] = None")
    command = [*unshare, "sh", "-c", setup, "sh", *script(tmp_path, source)]
    output = run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert output == "no temp folder\n" + "[[0, 1, 2, 3], [4, 5, 6, 7]]\n" * 2


def test_few_descriptors_many_reads_and_thousands_of_kept_batches(tmp_path, s3):
    upload(s3, 600)
    s3.set(latency_ms=50)
    source = f"""
        import resource, numpy, asyncload
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        dataset = asyncload.AsyncDataset(
            "s3://data/", lambda data: numpy.full(70_000, data[0], "u1"), io_concurrency=512,
            storage_options={s3.storage_options!r}, cache_dir={str(tmp_path / "cache")!r},
        )
        kept = [batch for epoch in range(4) for batch in dataset]
        print([b[0, -1] for b in kept] == [n % 256 for n in range(600)] * 4)
        print(dataset.stats().retries)
    """
    assert run(script(tmp_path, source)) == "True\n0\n"


@pytest.fixture
def cgroup():
    """A new group below our own, limited to 900 MB."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("memory", ""):
            group = Path(f"/sys/fs/cgroup/{controllers}{path}/asyncload-test-{os.getpid()}")
            break
    try:
        group.mkdir()
    except OSError:
        pytest.skip("cannot make a cgroup")
    try:
        limit = group / ("memory.limit_in_bytes" if controllers else "memory.max")
        if not limit.exists():
            pytest.skip("no memory controller here")
        limit.write_text("900000000")
        yield group
    finally:
        group.rmdir()


def test_a_cgroup_memory_limit(tmp_path, paths, cgroup):
    source = f"""
        import os, pathlib
        pathlib.Path({str(cgroup / "cgroup.procs")!r}).write_text(str(os.getpid()))
        import numpy, asyncload
        decode = lambda data: numpy.full(25_000_000, data[0], "u1")
        with asyncload.AsyncDataset({paths!r}, decode, batch_size=4) as dataset:
            print(sum(batch[:, -1].sum().item() for batch in dataset))
            print(dataset.stats().prefetch_bytes <= 112_500_000, dataset.stats().worker_restarts)
    """
    assert run(script(tmp_path, source)) == "780\nTrue 0\n"
