"""torchrun and Ray Train, training from S3 through one cache."""

import select
import socket
import tempfile

import pytest

from benchmarks.harness.ray_cluster import OFFLINE
from tests.frameworks.launch import EVERY_ID, ids, launch, reports, write_samples, write_shards

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture
def bucket(s3, tmp_path):
    write_samples(tmp_path / "samples")
    write_shards(tmp_path / "shards")
    write_samples(s3.root / "data" / "train")
    return {"AWS_ENDPOINT_URL": s3.url}


def check_epochs(folder, first, second, s3):
    for kind in "", "-records":
        before, after = reports(folder, first + kind), reports(folder, second + kind)
        assert [ids(before + after, epoch) for epoch in range(3)] == [EVERY_ID] * 3
        assert len(ids(before, 1)) == 16
        assert len({len(steps) for steps in after}) == 1
    # Without a shared cache, each rank would download most files for itself.
    stats = s3.stats()
    assert len(EVERY_ID) <= stats["get"] - stats["not_modified"] < 2 * len(EVERY_ID)


def test_torchrun_killed_on_two_ranks_resumes_on_three(s3, bucket, tmp_path):
    launch("ddp", tmp_path, "killed", ranks=2, env=bucket, fails=True)
    for name, fact in (("seeds", "the seed is"), ("sources", "fingerprint is")):
        assert [fact in message for message in reports(tmp_path, name)] == [True, True]
    first, second = reports(tmp_path, "state")
    assert first == second

    launch("ddp", tmp_path, "resumed", ranks=3, env=bucket)
    assert len(reports(tmp_path, "resumed")) == 3
    check_epochs(tmp_path, "killed", "resumed", s3)


def test_ray_train_recovers_from_a_failure(s3, bucket, tmp_path):
    # Ray's sockets need a short path. Any web request that it made would end at this proxy.
    with tempfile.TemporaryDirectory() as short, socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {
            "HOME": str(tmp_path),
            "RAY_TRAIN_V2_ENABLED": "1",
            "http_proxy": address,
            "https_proxy": address,
            "no_proxy": "127.0.0.1,localhost",
        }
        launch("ray_train", tmp_path, short, env=bucket | OFFLINE | env)
        assert not select.select([proxy], [], [], 0)[0]
    check_epochs(tmp_path, "before", "after", s3)
