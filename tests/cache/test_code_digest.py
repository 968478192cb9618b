"""What counts as a change of `decode` or `read`, for decoded samples and kept counts."""

import argparse
import json
import os
import sqlite3
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

import asyncload
from asyncload._cache.code_digest import code_digest
from asyncload._migrations import old_digests


def digest_of(source, value):
    space = {"__name__": "__main__", "np": np, "torch": torch, "argparse": argparse}
    exec(textwrap.dedent(source).replace("VALUE", value), space)
    digest = code_digest(space["decode"])
    assert digest.unknown is None
    return digest.whole


@pytest.mark.parametrize(
    "source",
    [
        "SIZES = {'side': VALUE}\ndef decode(data): return SIZES['side']",
        "SIZES = [VALUE]\ndef decode(data): return SIZES[0]",
        "IDS = dict.fromkeys(range(5000), 0) | {4999: VALUE}\ndef decode(data): return IDS[data]",
        "KEPT = {'a', 'VALUE'}\ndef decode(data): return data in KEPT",
        "SCALE = VALUE\ndef decode(data): return [byte * SCALE for byte in data]",
        "SCALE = VALUE\ndef decode(data): return map(lambda byte: byte * SCALE, data)",
        "decode = (lambda mean: lambda data: data - mean)(np.array([0.5, VALUE]))",
        "MEAN = torch.tensor([VALUE])\ndef decode(data): return data - MEAN",
        "args = argparse.Namespace(side=VALUE)\ndef decode(data): return args.side",
        "def helper(): return VALUE\ndef decode(data): return helper()",
        "class D:\n side = VALUE\n def __call__(self, data): return self.side\ndecode = D()",
        "args = argparse.Namespace(side=VALUE)\ndef decode(data): return vars(args)['side']",
        "args = argparse.Namespace(s=VALUE)\nh = lambda a: a.s\ndef decode(data): return h(args)",
        "a = argparse.Namespace(b=argparse.Namespace(c=VALUE))\ndef decode(data): return a.b.c",
        "class C:\n _side = VALUE\ndef decode(data): return C._side",
        "class C:\n __slots__ = 's'\nc = C(); c.s = VALUE\ndef decode(data): return c.s",
        "class C:\n @property\n def s(self): return VALUE\nc = C()\ndecode = lambda data: c.s",
        "class C:\n def f(self): return self.s\nc = C(); c.s = VALUE\ndecode = lambda d: c.f()",
        "class A:\n def f(self): return self.s\n"
        "class B(A):\n def f(self, d): return super().f()\nb = B(); b.s = VALUE\ndecode = b.f",
        "import functools\ndecode = functools.partial(lambda d, **k: k, side=VALUE)",
        "import functools\ndecode = functools.partial(lambda *a: a, VALUE)",
        "import functools\nh = functools.cache(lambda: VALUE)\ndecode = lambda data: h()",
        "import enum\nclass E(enum.Enum):\n A = VALUE\ndecode = lambda data: E.A.value",
        "import re\nfind = re.compile('VALUE').findall\ndecode = lambda data: find(data)",
        "import collections\nQ = collections.deque([VALUE])\ndecode = lambda data: Q[0]",
        "import pandas\nT = pandas.DataFrame({'a': [VALUE]})\ndecode = lambda data: T.a[0]",
        "decode = {b'cat': VALUE}.get",
        "decode = torch.no_grad()(lambda data: VALUE)",
        "decode = torch.nn.Linear(1, 1, False); torch.nn.init.constant_(decode.weight, VALUE)",
        "BIG = np.zeros(2**26 + 1, 'u1'); BIG[-1] = VALUE\ndecode = lambda data: BIG[data]",
        "from math import floor as f1, ceil as f2\nf = fVALUE\ndecode = lambda data: f(data)",
        "from asyncload import decoders\ndecode = decoders.image(size=VALUE)",
    ],
)
def test_a_changed_value_changes_the_digest(source):
    assert digest_of(source, "1") == digest_of(source, "1") != digest_of(source, "2")


@pytest.mark.parametrize(
    "source",
    [
        "args = argparse.Namespace(side=1, run=VALUE)\ndef decode(data): return args.side",
        "import functools\nargs = argparse.Namespace(side=1, run=VALUE)\n"
        "decode = functools.partial(lambda data, args: [args.side for _ in data], args=args)",
        "class M:\n def size(self): return self.side\n def f(self, data): return self.size()\n"
        "m = M(); m.side, m.trainer = 1, (n for n in [VALUE])\ndecode = m.f",
        "rng = np.random.default_rng(VALUE)\ndecode = lambda data: rng.random()",
        "import threading\nlock = threading.Lock()\nVALUE\ndecode = lambda data: lock",
    ],
)
def test_what_cannot_bear_on_the_result_does_not(source):
    assert digest_of(source, "1") == digest_of(source, "2")


def test_a_file_variable_or_module_that_the_code_reads_counts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "saved").mkdir()
    sources = [
        "def decode(data): return open('words.txt').read()",
        "def decode(data): return Tokenizer.from_pretrained('saved')",
        "import os\ndef decode(data): return os.environ['SIDE']",
        "def decode(data):\n from digested_settings import SIDE\n return SIDE",
    ]

    def digests(side):
        for name in "words.txt", "saved/words.txt", "digested_settings.py":
            (tmp_path / name).write_text(f"SIDE = {side}")
        monkeypatch.setenv("SIDE", side)
        found = [digest_of(source, "") for source in sources]
        del sys.modules["digested_settings"]
        return found

    first = digests("1")
    assert digests("1") == first and not {*digests("2")} & {*first}


def test_a_reinstalled_library_changes_the_cache_but_not_a_checkpoint(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "digested_library.py").write_text("def clean(text): return text")
    monkeypatch.syspath_prepend(folder)

    def decode(data):
        import digested_library

        return digested_library.clean(data)

    before = code_digest(decode)
    (folder / "digested_library.py").write_text("def clean(text): return text.lower()")
    after = code_digest(decode)
    assert before.code == after.code and before.whole != after.whole
    assert "digested_library" not in sys.modules


def test_the_digest_is_the_same_in_another_process_and_after_a_trip_by_value():
    pytest.importorskip("tokenizers")
    script = """
import collections, dataclasses, enum, logging, pickle, sys, cloudpickle, tokenizers
from asyncload._cache.code_digest import code_digest
@dataclasses.dataclass
class Settings: side: int = 3
class Kind(enum.Enum): CAT = 1
Pair = collections.namedtuple("Pair", "a b")
words, log = {"a", "b", "c", "d"}, logging.getLogger("mine")
core = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip("abcdefg", range(7))), []))
def decode(data): return Settings(), Kind.CAT, Pair(words, log), core.encode(data)
if sys.argv[1] == "load": decode = pickle.load(sys.stdin.buffer)
print(code_digest(decode)[:3], file=sys.stderr)
sys.stdout.buffer.write(cloudpickle.dumps(decode))
"""

    def run(seed, how, given=b""):
        env = os.environ | {"PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", script, how]
        return subprocess.run(command, input=given, env=env, capture_output=True, check=True)

    first = run("1", "make")
    assert run("2", "load", first.stdout).stderr == first.stderr and b"None" in first.stderr


def samples(path, decode, cache):
    options = {"cache_dir": cache, "cache_decoded": "v1", "batch_size": None, "num_workers": 0}
    with asyncload.AsyncDataset([str(path)], decode, **options) as dataset:
        return list(dataset)


@pytest.mark.parametrize(
    "kind", ["tokenizers", pytest.param("transformers", marks=pytest.mark.slow)]
)
def test_cache_decoded_notices_another_vocabulary(tmp_path, kind, caplog):
    tokenizers = pytest.importorskip("tokenizers")
    (path := tmp_path / "text.txt").write_bytes(b"cat dog")

    def ids_under(*words):
        model = tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, unk_token="?")
        core = tokenizers.Tokenizer(model)
        core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        if kind == "tokenizers":
            return samples(path, lambda data: core.encode(data.decode()).ids, tmp_path / "cache")
        fast = pytest.importorskip("transformers").PreTrainedTokenizerFast(tokenizer_object=core)
        return samples(path, lambda data: fast(data.decode())["input_ids"], tmp_path / "cache")

    assert ids_under("?", "cat", "dog") == ids_under("?", "cat", "dog") == [[1, 2]]
    assert not caplog.text
    assert ids_under("?", "dog", "cat") == [[2, 1]]


def test_nothing_is_reused_behind_an_object_that_cannot_be_read(tmp_path, caplog):
    (path := tmp_path / "a.txt").write_text("word")
    database = sqlite3.connect(":memory:", check_same_thread=False)

    def label(data):
        return database.execute("pragma user_version").fetchone()[0]

    for version in 1, 2:
        database.execute(f"pragma user_version = {version}")
        assert samples(path, label, tmp_path / "cache") == [version]
        source = asyncload.records(path, read=lambda f: [0] * label(f), cache_dir=tmp_path / "c")
        assert len(source) == version
    database.close()
    assert "sqlite3.Connection" in caplog.text


def test_entries_of_earlier_releases_serve_only_code_that_their_digest_covered():
    def of(source):
        exec(source, space := {"__name__": "__main__", "json": json})
        return code_digest(space["decode"]).simple and old_digests(space["decode"])

    first, second = of("SIDE = 1\ndef decode(data): return json.loads(data), SIDE")
    assert not {first, second} & {*of("SIDE = 2\ndef decode(data): return json.loads(data), SIDE")}
    assert len(of("SIDE = [1]\ndef decode(data): return SIDE")) == 1  # 0.1.0 passed over lists
    assert not of("parser = json.JSONDecoder()\ndef decode(data): return parser.decode(data)")


def test_a_value_that_changes_between_passes_is_noticed_with_no_workers(tmp_path):
    (path := tmp_path / "a.txt").write_text("word")
    scale = [1]
    options = {"cache_dir": tmp_path / "cache", "cache_decoded": "v1", "num_workers": 0}
    with asyncload.AsyncDataset(
        [str(path)], lambda _: scale[0], batch_size=None, **options
    ) as data:
        assert list(data) == [1]
        scale[0] = 2
        assert list(data) == [2]
