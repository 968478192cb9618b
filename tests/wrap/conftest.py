import http.server
import multiprocessing
import threading

import pytest


class Refusal(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def refused():
    """A URL whose server refuses every request. It counts as an outage does, but at once."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusal) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}/file"
        server.shutdown()
        thread.join()


@pytest.fixture
def ambient_s3(s3, monkeypatch):
    """The `s3` fixture, as the endpoint of any client that is given none."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.storage_options["endpoint_url"])
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    return s3


@pytest.fixture(autouse=True, scope="session")
def shared_heap():
    """`multiprocessing` keeps the file behind its first shared value for good."""
    return multiprocessing.get_context("fork").Value("i")
