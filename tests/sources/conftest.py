import io

import pyarrow.csv
import pytest
import uvloop


@pytest.fixture(autouse=True, scope="session")
def signal_pipes():
    """libuv and pyarrow each open one pipe for the life of the process, on first use."""
    uvloop.new_event_loop().close()
    pyarrow.csv.read_csv(io.BytesIO(b"a\n1\n"))
