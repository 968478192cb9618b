import contextlib
import http.server
import re
import runpy
import subprocess
import sys
import threading
from http.client import HTTPConnection
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
EXPECTED = {
    "clips": "epoch 2: [4, 8, 112, 112, 3]",
    "audio": "step 20: validation error 0.0025",
    "index": "epoch 1: ",
    "rows": "epoch 2: loss 0.",
    "points": "epoch 2: 32 samples",
    "parquet_images": "epoch 2: 256 of 256 right",
}


def run(name, *arguments, cwd):
    command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def serve(name, s3, monkeypatch):
    """Put an example's generated data on the server, and return its URLs."""
    (folder := Path(s3.root, "data", name)).mkdir(parents=True)
    paths = runpy.run_path(str(EXAMPLES / f"{name}.py"))["generate"](str(folder))
    paths = [paths] if isinstance(paths, str) else paths
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
    return [f"s3://{Path(path).relative_to(s3.root)}" for path in paths]


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_example_runs_on_generated_data(name, tmp_path):
    assert EXPECTED[name] in run(name, cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_example_runs_on_a_url(name, s3, tmp_path, monkeypatch):
    assert EXPECTED[name] in run(name, *serve(name, s3, monkeypatch), cwd=tmp_path)
    assert s3.stats()["get"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True], ids=["generated", "url"])
def test_packed_text_learns_and_resumes_under_other_weights(remote, s3, tmp_path, monkeypatch):
    """Tests download nothing, so GPT-2's kind of tokenizer is trained here."""
    from transformers import GPT2Tokenizer

    words = runpy.run_path(str(EXAMPLES / "packed_text.py"))["WORDS"].values()
    texts = [" ".join(each * 2) for each in words]
    GPT2Tokenizer().train_new_from_iterator(texts, 400).save_pretrained(tmp_path / "tokenizer")
    urls = serve("packed_text", s3, monkeypatch) if remote else []
    output = run("packed_text", "--tokenizer", "tokenizer", *urls, cwd=tmp_path)
    first, second = re.findall(r"loss ([\d.]+), sequences so far \[(\d+), (\d+)\]", output)
    assert float(second[0]) < 2.6  # guessing among a corpus's nine words gives 2.2
    assert [*map(int, first[1:])] == pytest.approx([256, 64], abs=2)
    assert [*map(int, second[1:])] == pytest.approx([256 + 160, 64 + 160], abs=2)
    assert (s3.stats()["get"] > 0) == remote


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True], ids=["generated", "url"])
def test_speech_is_batched_with_little_padding(remote, s3, tmp_path, monkeypatch):
    urls = serve("speech_buckets", s3, monkeypatch) if remote else []
    output = run("speech_buckets", *urls, cwd=tmp_path)
    assert float(re.search(r"50 steps with ([\d.]+)% padding", output)[1]) < 10
    assert (s3.stats()["get"] > 0) == remote


@pytest.fixture
def witness(minio):
    """A relay in front of MinIO: its URL, and the objects fetched through it."""
    fetched = []

    class Relay(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self):
            if self.command == "GET" and self.path.partition("?")[0].endswith(".png"):
                fetched.append(self.path)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            upstream = HTTPConnection(minio.address)
            upstream.request(self.command, self.path, body or None, dict(self.headers))
            reply = upstream.getresponse()
            body = reply.read()
            upstream.close()
            self.send_response(reply.status)
            self.send_header("ETag", reply.getheader("ETag", ""))
            self.send_header("Content-Length", reply.getheader("Content-Length", len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_HEAD = do_PUT = relay

        def handle(self):
            with contextlib.suppress(ConnectionError):  # the loser of a hedged read hangs up
                super().handle()

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 1024
        daemon_threads = False

    with Server(("127.0.0.1", 0), Relay) as server:
        (thread := threading.Thread(target=server.serve_forever)).start()
        yield f"http://127.0.0.1:{server.server_port}", fetched
        server.shutdown()
        thread.join()


@pytest.mark.slow
@pytest.mark.minio
def test_digits_are_learnt_from_minio_and_a_second_run_fetches_nothing(
    minio, witness, tmp_path, monkeypatch
):
    url, fetched = witness
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.storage_options["key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.storage_options["secret"])
    arguments = ["--endpoint", url, "--bucket", minio.bucket, "--cache-dir", tmp_path / "cache"]

    def accuracies():
        output = run("digits_minio", *arguments, cwd=tmp_path)
        return [float(share) for share in re.findall(r"([\d.]+)% of held-out", output)]

    first = accuracies()
    assert first[-1] >= 90
    assert len(set(fetched)) == 1797
    fetched.clear()
    assert accuracies() == first
    assert fetched == []
