"""Workers see the user's modules and objects as they are at the start of each pass."""

import importlib
import io
import multiprocessing
import os
import sys
import textwrap
import threading

import pytest

import asyncload
from asyncload import AsyncloadError
from asyncload._ipc import code_packer, code_transfer
from asyncload._ipc.code_packer import Hasher
from asyncload._sources.compact import Compact
from tests.loader.work import ids, run, script

CONFIG = """
import argparse, dataclasses, threading, types
SIZE = 224
UNUSED = 0
CFG = {"size": 224}
ARGS = argparse.Namespace(size=224)
LOCKED = types.SimpleNamespace(lock=threading.Lock(), inner={"size": 224, "lock": threading.Lock()})
class Settings:
    size = 224
    class Inner:
        size = 224
class Derived(Settings):
    pass
@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: int = 224
FROZEN = Frozen()
def size():
    return SIZE
"""


forgotten = []


def forget(folder):
    for name, module in list(sys.modules.items()):
        places = [vars(module).get("__file__"), *vars(module).get("__path__", ())]
        if name.startswith("my_") and any(str(place).startswith(str(folder)) for place in places):
            del sys.modules[name]
            forgotten.append(module)


@pytest.fixture(autouse=True, scope="module")
def shared_heap():
    """multiprocessing opens its heap on first use, for the life of the process."""
    multiprocessing.RawValue("i")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes `my_code` and `my_config`, and gives a namespace that has imported both."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.syspath_prepend(folder)

    def write(code, **others):
        for name, source in {"my_code": code, "my_config": CONFIG, **others}.items():
            (path := folder / f"{name}.py").parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return {name: importlib.import_module(f"my_{name}") for name in ("code", "config")}

    yield write
    forget(folder)
    while forgotten:
        vars(forgotten.pop()).get("FILE", io.BytesIO()).close()


@pytest.fixture
def afresh(tmp_path):
    """Loads a packed value with the project imported anew, as a worker's interpreter does."""

    def load(value):
        fd, modules = code_transfer.pack(value).fd, dict(sys.modules)
        forget(tmp_path)
        try:
            return code_transfer.load(fd).value(b"")
        finally:
            code_transfer.apply({})
            forget(tmp_path)
            sys.modules.update(modules)

    return load


def changed_by(value, change):
    code = code_transfer.pack(value)
    os.close(code.fd)
    before = code_transfer.Survey(code.met, value)
    change()
    return code_transfer.Survey(code.met, value).differs_from(before)


def returning(expression, head="import my_config"):
    return f"{textwrap.dedent(head)}\ndef decode(data):\n    return {expression}\n"


SET_SIZE = "config.SIZE = 384"
SET_ITEM = "config.CFG['size'] = 384"
SET_CLASS = "config.Settings.size = 384"
USES = {
    "import": (returning("my_config.SIZE"), SET_SIZE),
    "from import": (returning("SIZE", "from my_config import SIZE"), "code.SIZE = 384"),
    "imported dict": (returning("CFG['size']", "from my_config import CFG"), SET_ITEM),
    "namespace": (returning("my_config.ARGS.size"), "config.ARGS.size = 384"),
    "frozen": (returning("my_config.FROZEN.size"), "config.FROZEN = config.Frozen(384)"),
    "new global": (returning("getattr(my_config, 'NEW', 224)"), "config.NEW = 384"),
    "class": (returning("my_config.Settings.size"), SET_CLASS),
    "base class": (returning("my_config.Derived().size"), SET_CLASS),
    "subclass": (returning("my_config.Derived.size"), "config.Derived.size = 384"),
    "inner class": (returning("my_config.Settings.Inner.size"), "config.Settings.Inner.size = 384"),
    "helper": (returning("size()", "from my_config import size"), SET_SIZE),
    "comprehension": (returning("[my_config.SIZE for _ in 'a'][0]"), SET_SIZE),
    "computed name": (returning("getattr(my_config, 'size'.upper())"), SET_SIZE),
    "vars": (returning("vars(my_config.Settings)['SIZE'.lower()]"), SET_CLASS),
    "globals()": (returning("globals()['n'.upper()]", "N = 224"), "code.N = 384"),
    "format": (returning("int('{0.SIZE}'.format(my_config))"), SET_SIZE),
    "import inside": ("def decode(_):\n from my_config import SIZE\n return SIZE", SET_SIZE),
    "import_module": (
        returning("importlib.import_module('my_config').SIZE", "import importlib"),
        SET_SIZE,
    ),
    "default": ("import my_config as c\ndef decode(_, d=c.CFG): return d['size']", SET_ITEM),
    "beside a lock": (
        returning("my_config.LOCKED.inner['size']"),
        "config.LOCKED.inner['size'] = 384",
    ),
    "patched helper": (returning("my_config.size()"), "config.size = lambda: 384"),
    "patched under its name": (
        returning("my_config.size()"),
        "import functools; config.size = functools.wraps(config.size)(lambda: 384)",
    ),
    "reloaded in place": (returning("224"), "code.decode.__code__ = (lambda _: 384).__code__"),
    "registry": (
        returning("OPS['a']()", "import my_config\nOPS = {'a': my_config.size}"),
        SET_SIZE,
    ),
    "lambda": (returning("f()", "import my_config\nf = lambda: my_config.SIZE"), SET_SIZE),
    "lru_cache": (
        "import functools, my_config\n@functools.cache\ndef decode(_): return my_config.SIZE",
        SET_SIZE,
    ),
    "a library's decorator": (
        "import torch, my_config\n@torch.no_grad()\ndef decode(_): return my_config.SIZE",
        SET_SIZE,
    ),
    "property": (
        """
        import my_config
        class Decode:
            def __call__(self, data): return self.side
            side = property(lambda self: self.look())
            @staticmethod
            def look(): return my_config.SIZE
        decode = Decode()
        """,
        SET_SIZE,
    ),
    "called by a library": (
        """
        import torch, my_config
        class Decode(torch.nn.Module):
            def forward(self, data): return my_config.SIZE
        decode = Decode()
        """,
        SET_SIZE,
    ),
    "filled ahead": (
        returning("SEEN.setdefault('a', 224)", "SEEN = {}"),
        "code.SEEN['a'] = 384",
    ),
    "sentinel": (
        returning("CFG['b'] * (CFG['a'] is NONE)", "NONE = object()\nCFG = {'a': NONE, 'b': 224}"),
        "code.CFG['b'] = 384",
    ),
    "one of a million": (
        returning("int(BIG[654_321])", "import numpy\nBIG = numpy.full(10**6, 224)"),
        "code.BIG[654_321] = 384",
    ),
}


@pytest.mark.parametrize(("source", "change"), USES.values(), ids=USES)
def test_a_value_in_use_is_sent_and_its_change_is_noticed(project, afresh, source, change):
    modules = project(source)
    decode = modules["code"].decode
    assert afresh(decode) == 224
    assert not changed_by(decode, lambda: None)
    assert changed_by(decode, lambda: exec(change, dict(modules)))
    assert afresh(decode) == 384


def test_a_relative_import_in_a_package_without_an_init_file(project, afresh):
    files = {"my_pack/a": "def f():\n from . import b\n return b.N", "my_pack/b": "N = 224"}
    modules = project(returning("my_pack.a.f()", "import my_pack.a, my_pack.b"), **files)
    sys.modules["my_pack.b"].N = 384
    assert afresh(modules["code"].decode) == 384


def test_a_module_that_only_the_worker_imports_sees_the_config(project, afresh):
    files = {"my_pack/late": "from my_config import SIZE\nside = SIZE"}
    modules = project("def decode(_):\n from my_pack import late\n return late.side", **files)
    modules["config"].SIZE = 384
    assert afresh(modules["code"].decode) == 384 and "my_pack" not in sys.modules


def test_a_module_that_can_be_imported_only_once_the_config_is_set(project, afresh):
    late = returning("N + my_config.UNUSED", "import my_config\nN = 1 // my_config.UNUSED")
    project("", my_late=late)["config"].UNUSED = 1
    (module := importlib.import_module("my_late")).N = 383
    assert afresh(module.decode) == 384


OWN = {
    "lock": returning("L.acquire() and L.release() or 1", "import threading\nL = threading.Lock()"),
    "logger": returning("LOG.debug('') or 1", "import logging\nLOG = logging.getLogger('mine')"),
    "client": returning(
        "int(bool(S3.meta.region_name))",
        "import boto3\nS3 = boto3.client('s3', region_name='us-east-1')",
    ),
    "pool": returning(
        "POOL.submit(int, 1).result()",
        "import concurrent.futures as f\nPOOL = f.ThreadPoolExecutor(1)",
    ),
    "cannot be unpickled": """
        class Config:
            def __init__(self): self.values = {"n": 1}
            def __getattr__(self, name): return self.values[name]
        CFG = Config()
        def decode(_): return CFG.n
    """,
    "global made on first use": """
        import threading
        _lock, _opened = None, 0
        def lock():
            global _lock, _opened
            if not _opened:
                _lock, _opened = threading.Lock(), 1
            return _lock
        def decode(_):
            with lock(): return 1
    """,
    "memo": """
        import threading
        _locks, _more = {}, []
        def decode(_, _own={}):
            _locks[len(_locks)] = _own[len(_own)] = threading.Lock()
            _more.append(threading.Lock())
            return 1
    """,
    "attribute made on first use": """
        import functools, threading
        class Store:
            shared = None
            def __init__(self): self.own = None
            @functools.cached_property
            def cached(self): return threading.Lock()
            def get(self):
                self.own = self.own or threading.Lock()
                Store.shared = Store.shared or threading.Lock()
                with self.own, self.shared, self.cached: return 1
        STORE = Store()
        def decode(_): return STORE.get()
    """,
    "set up once": """
        _done = False
        def decode(_):
            global _done
            if _done:
                return 0
            _done = True
            return 1
    """,
    "descriptor": """
        FILE, _fd = open(__file__), None
        def decode(_):
            global _fd
            fresh = _fd is None
            if fresh:
                _fd = FILE.fileno()
            return int(fresh)
    """,
}


@pytest.mark.parametrize("source", OWN.values(), ids=OWN)
def test_what_a_fresh_import_makes_for_itself_is_left_to_it(project, afresh, source):
    decode = project(source)["code"].decode
    assert decode(b"") == 1 == afresh(decode)
    assert not changed_by(decode, lambda: decode(b""))


@pytest.mark.parametrize(
    ("source", "change", "name"),
    [
        (returning("my_config.SIZE"), "config.SIZE = lock", "my_config.SIZE"),
        (returning("my_config.CFG"), "config.CFG['size'] = lock", "my_config.CFG.size"),
        (returning("my_config.Derived.size"), "config.Settings.size = lock", "Settings.size"),
        (
            returning("M", "M = None\ndef set_model(m):\n global M\n M = m"),
            "code.set_model(lock)",
            "my_code.M",
        ),
        (
            returning("N.value", "import multiprocessing\nN = multiprocessing.Value('i', 0)"),
            "code.N.value = 1",
            "my_code.N",
        ),
        (
            returning("S3", "import boto3\nS3 = boto3.client('s3')"),
            "code.S3 = code.boto3.client('s3', endpoint_url='http://127.0.0.1:1')",
            "my_code.S3",
        ),
    ],
)
def test_a_value_that_differs_and_cannot_be_sent_is_named(project, afresh, source, change, name):
    modules = project(source)
    decode = modules["code"].decode
    assert changed_by(decode, lambda: exec(change, modules | {"lock": threading.Lock()}))
    with pytest.raises(AsyncloadError, match=f"{name} is not what a fresh import.*worker_init_fn"):
        afresh(decode)


def test_what_the_code_does_not_use_is_neither_a_change_nor_an_error(project, afresh):
    modules = project(
        """
        import numpy, my_config
        WRITER, RNG = None, numpy.random.default_rng(0)
        class Task:
            def decode(self, data): return my_config.SIZE + int(RNG.random())
            def log(self): WRITER.write()
        """
    )
    modules["code"].WRITER = threading.Lock()
    decode = modules["code"].Task().decode
    assert afresh(decode) == 224
    assert not changed_by(decode, lambda: exec("config.UNUSED = code.RNG.random()", modules))


def test_a_package_installed_from_a_folder_is_the_users_own(tmp_path, monkeypatch):
    (info := tmp_path / "site-packages/my_app-1.dist-info").mkdir(parents=True)
    (info / "direct_url.json").write_text('{"dir_info": {}, "url": "file:///src/app"}')
    (info / "RECORD").write_text("my_app.py,,\n")
    monkeypatch.syspath_prepend(info.parent)
    for name in ("my_app", "my_library"):
        (info.parent / f"{name}.py").touch()
    found = [code_packer.is_users(importlib.import_module(n)) for n in ("my_app", "my_library")]
    forget(tmp_path)
    assert found == [True, False]


def values(dataset):
    return {value for batch in ids(dataset) for value in batch}


@pytest.mark.parametrize("workers", [0, 1])
def test_decode_sees_a_config_module_as_it_is_at_each_pass(project, make, paths, workers):
    config = (modules := project(returning("my_config.CFG['size']")))["config"]
    dataset = make(paths, modules["code"].decode, num_workers=workers)
    for size in (128, 384, 224):
        config.CFG["size"] = size
        assert values(dataset) == {size}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_changed_global_is_a_miss_in_the_decoded_cache(project, make, paths, tmp_path, workers):
    config = (modules := project(returning("my_config.SIZE")))["config"]
    options = {"cache_dir": tmp_path / "cache", "cache_decoded": "v1", "num_workers": workers}
    dataset = make(paths, modules["code"].decode, **options)
    for config.SIZE in (128, 128, 384):
        assert values(dataset) == {config.SIZE}


@pytest.mark.parametrize("workers", [0, 1])
def test_every_stage_and_its_own_attributes_are_as_they_are_at_each_pass(
    project, make, paths, workers
):
    code = project(
        """
        import numpy
        STEP, FIRST = 0, 0
        class Add:
            n = 0
            def __call__(self, value): return numpy.array(value) + self.n
        def pick(item): return item, STEP
        def init(worker):
            global started
            started = FIRST
        def decode(item): return item[1] + started
        started = 0
        """
    )["code"]
    transform, mixup = code.Add(), code.Add()
    dataset = make(
        asyncload.Source(paths).map(lambda path: code.pick(asyncload.File(path))),
        code.decode,
        transform=transform,
        collate_fn=mixup,
        worker_init_fn=code.init,
        num_workers=workers,
    )
    total = 0
    for holder, name in [(code, "STEP"), (transform, "n"), (mixup, "n"), (code, "FIRST")]:
        assert values(dataset) == {total}
        setattr(holder, name, 1)
        total += bool(workers or name != "FIRST")
    assert values(dataset) == {total}


@pytest.mark.parametrize("workers", [0, 1])
def test_read_is_as_it_is_at_each_pass(project, make, tmp_path, workers):
    modules = project("import my_config\ndef read(file): return [my_config.SIZE] * 4")
    (tmp_path / "a.bin").write_bytes(b"1")
    source = asyncload.records(str(tmp_path / "*.bin"), read=modules["code"].read)
    dataset = make(source, int, num_workers=workers)
    for size in (128, 384):
        modules["config"].SIZE = size
        assert values(dataset) == {size}


def test_an_error_in_a_worker_names_the_value_and_a_fix_is_taken_up(project, make, paths):
    modules = project(returning("my_config.SIZE"))
    dataset = make(paths, modules["code"].decode, num_workers=1)
    modules["config"].SIZE = threading.Lock()
    with pytest.raises(AsyncloadError, match=r"my_config\.SIZE is not what a fresh import"):
        values(dataset)
    modules["config"].SIZE = 384
    assert values(dataset) == {384}


def test_unchanged_code_keeps_its_workers_and_tables_are_not_pickled_again(
    project, make, paths, monkeypatch
):
    class Pid:
        def __call__(self, value):
            return os.getpid()

    code = project(OWN["attribute made on first use"])["code"]
    source = asyncload.Source(paths).map(asyncload.File)
    dataset = make(source, code.decode, transform=Pid(), num_workers=1)
    first, seen = values(dataset), []
    reduce = Hasher.reducer_override
    monkeypatch.setattr(
        Hasher, "reducer_override", lambda s, v: seen.append(type(v)) or reduce(s, v)
    )
    code.decode(b"")
    assert values(dataset) == first == values(dataset)
    assert Pid in seen and Compact not in seen


def test_a_script_that_sets_its_own_globals_and_its_modules(project, paths, tmp_path):
    project(returning("my_config.ARGS.scale(my_config.SIZE)"))
    source = f"""
        import PIL.ImageFile, asyncload, my_code, my_config
        class Args:
            def scale(self, size):
                return size * factor, self
        def decode(data):
            from PIL import ImageFile
            size, args = my_code.decode(data)
            return size + ImageFile.LOAD_TRUNCATED_IMAGES, args
        my_config.ARGS = Args()
        with asyncload.AsyncDataset({paths[:1]}, decode, batch_size=None, num_workers=1) as train:
            for factor, truncated in (1, False), (2, False), (2, True), (2, False):
                PIL.ImageFile.LOAD_TRUNCATED_IMAGES = truncated
                [(size, args)] = train
                print(size, type(args) is Args, Args.scale.__globals__ is globals())
    """
    lines = run(script(tmp_path / "project", source)).splitlines()
    assert lines == [f"{size} True True" for size in (224, 448, 449, 448)]


def test_a_wrapped_dataset_in_fresh_interpreters_sees_its_modules_at_each_pass(project):
    modules = project(
        """
        import threading, my_config
        LOCK = threading.Lock()
        class Data:
            offset = 0
            def __len__(self): return 4
            def __getitem__(self, index):
                with LOCK: return my_config.SIZE + self.offset
        """
    )
    data = modules["code"].Data
    with asyncload.wrap(data(), 2, num_workers=1, multiprocessing_context="spawn") as loader:
        for modules["config"].SIZE, data.offset in [(128, 1), (384, 0)]:
            assert values(loader) == {modules["config"].SIZE + data.offset}


def test_workers_do_not_share_the_position_of_a_file_that_a_module_opened(project, tmp_path):
    (tmp_path / "table").write_bytes(bytes(range(64)))
    code = f"""
        import time
        FILE = open({str(tmp_path / "table")!r}, "rb", buffering=0)
        def decode(item):
            FILE.seek(item[1])
            time.sleep(0.005)
            return FILE.read(1)[0]
    """
    source = asyncload.Source([(asyncload.File(str(tmp_path / "table")), n) for n in range(48)])
    decode = project(code)["code"].decode
    with asyncload.AsyncDataset(source, decode, batch_size=4, num_workers=3) as dataset:
        assert [n for batch in dataset for n in batch.tolist()] == list(range(48))
