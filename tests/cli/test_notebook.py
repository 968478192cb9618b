import subprocess
import sys

import pytest

CELLS = [
    "import asyncload, numpy as np\nscale = 1",
    "def decode(data):\n    return np.frombuffer(data, np.uint8) * scale",
    "data = asyncload.AsyncDataset({folder!r}, decode, batch_size=2)",
    "print(list(data)[0].tolist())",
    "scale = 10\ndata.refresh()\nprint(list(data)[0].tolist())\ndata.close()",
]


@pytest.mark.slow
def test_cells_in_a_jupyter_kernel(tmp_path):
    (folder := tmp_path / "files").mkdir()
    for number in (1, 2):
        (folder / f"{number}.bin").write_bytes(bytes([number]))
    cells = [cell.format(folder=str(folder)) for cell in CELLS]
    driver = f"""
from jupyter_client.manager import KernelManager
manager = KernelManager(transport="ipc", ip="kernel")
manager.start_kernel()
client = manager.client()
client.start_channels()
try:
    client.wait_for_ready(100)
    for cell in {cells!r}:
        assert client.execute_interactive(cell, timeout=100)["content"]["status"] == "ok"
finally:
    client.stop_channels()
    manager.shutdown_kernel()
"""
    result = subprocess.run(
        [sys.executable, "-c", driver], capture_output=True, text=True, cwd=tmp_path, timeout=150
    )
    assert result.stdout == "[[1], [2]]\n[[10], [20]]\n", result.stderr
