import pytest


@pytest.fixture
def paths(tmp_path):
    """Thirty files. The nth holds n + 1 bytes of value n."""
    for n in range(30):
        (tmp_path / f"{n:02}").write_bytes(bytes([n]) * (n + 1))
    return sorted(tmp_path.iterdir())
