import pytest
import uvloop


@pytest.fixture(autouse=True, scope="session")
def libuv_started():
    """A process's first loop opens a pipe that libuv keeps for good, which is not a leak."""
    uvloop.new_event_loop().close()
