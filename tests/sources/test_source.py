import collections
import pickle
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncload import File, Source, files, manifest, mix
from asyncload._sources.file import files_in, fill
from asyncload._sources.source import as_source
from tests.loader.work import run
from tests.records.shards import tar_of

EPOCH_KEY = (0, 0)
Pair = collections.namedtuple("Pair", "file label")

texts = st.text(st.characters(exclude_categories=()), min_size=1, max_size=6)
file_marks = st.builds(File, texts, st.integers(0, 9), st.none() | st.integers(0, 9))
leaves = file_marks | texts | st.none() | st.booleans() | st.integers() | st.binary(max_size=3)
items = st.recursive(
    leaves | st.floats(allow_nan=False),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.sampled_from("abc"), inner)
        | st.builds(Pair, inner, inner)
    ),
    max_leaves=6,
)


def shipped(value):
    """As a helper gets it: by protocol 5, with read-only buffers."""
    buffers = []
    data = cloudpickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])


def assert_paths_agree(source, epoch_key=EPOCH_KEY):
    """The span table and `filled` say what `item`, `files_in` and `fill` say."""
    table = shipped(source._table)
    indices = list(range(len(table)))[::-1]
    spans = shipped(source._table.span_table()).spans(indices, epoch_key)
    for index, found in zip(indices, spans, strict=True):
        item = table.item(index, epoch_key)
        assert list(found) == [file._span() for file in files_in(item)]
        payloads = [b"%d" % number for number in range(len(found))]
        assert repr(table.filled(index, epoch_key, payloads)) == repr(fill(item, payloads))


@given(st.lists(items, max_size=8))
def test_a_list_comes_back_as_it_went_in(values):
    source = Source(values)
    assert repr(list(source)) == repr(values)
    assert_paths_agree(source)
    assert_paths_agree(source[::2] + source)
    assert shipped(source._table).fingerprint() == Source(values)._table.fingerprint()


def test_items_of_very_many_shapes():
    values = [{str(n): File(f"f{n}")} for n in range(300)] + ["bare"]
    assert_paths_agree(Source(values))


def test_numpy_values_keep_their_types_and_cannot_be_changed_by_decode():
    table = shipped(Source([(File("a"), np.float32(2), np.arange(3))] * 2)._table)
    _, scalar, array = table.filled(0, EPOCH_KEY, [b""])
    array += 1
    assert type(scalar) is np.float32
    assert table.item(0, EPOCH_KEY)[2].tolist() == [0, 1, 2]


def test_arrays_of_very_many_shapes_cannot_be_changed_after_a_map():
    table = Source([(File("a"), np.zeros(n + 1)) for n in range(300)]).map(tuple)._table
    table.filled(0, EPOCH_KEY, [b""])[1][:] = 1
    assert table.item(0, EPOCH_KEY)[1].tolist() == [0]


@pytest.mark.parametrize("make", [list, tuple, np.array, pd.Series])
def test_strings_are_files(make):
    source = as_source(make(["a*.jpg", "b//../c"]), None)
    assert list(source) == ["a*.jpg", "b//../c"]
    assert source._table.span_table().spans([1], EPOCH_KEY)[0][0][0] == "b//../c"
    assert source._table.filled(0, EPOCH_KEY, [b"x"]) == b"x"


def test_paths_are_files():
    assert list(Source([Path("a"), "b"])) == [Path("a"), "b"]
    assert_paths_agree(Source([Path("a"), "b"]))


def test_fill_keeps_container_types_and_leaves_the_item():
    item = collections.OrderedDict(a=Pair(File("a"), "x"), b=[File("b")])
    filled = fill(item, [b"1", b"2"])
    assert repr(filled) == repr(collections.OrderedDict(a=Pair(b"1", "x"), b=[b"2"]))
    assert item["b"] == [File("b")]


def test_the_span_table_holds_no_class_of_the_users():
    class Label:
        pass

    table = Source([Pair(File("a"), Label()), Pair(File("b"), Label())])._table
    assert pickle.loads(pickle.dumps(table.span_table())).spans([1], EPOCH_KEY)[0][0][0] == "b"
    assert type(shipped(table).item(0, EPOCH_KEY).label) is Label


def test_bulk_data_travels_outside_the_pickle():
    values = [
        {"a": File(f"{n}.jpg"), "b": [n, n], "c": str(n) * (n % 2) or None} for n in range(5000)
    ]
    table = Source(values)._table
    for part in table, table.span_table():
        assert len(pickle.dumps(part, 5, buffer_callback=lambda _: None)) < 2000


def test_helpers_need_no_heavy_library(tmp_path):
    (tmp_path / "m.csv").write_text("Path,n\na,1\nb,\n")
    table = mix([manifest(tmp_path / "m.csv"), ["c"]])._table
    code = (
        "import pickle, sys; t = pickle.load(sys.stdin.buffer); t.filled(0, (0, 0), [b'']);"
        "t.span_table().spans([0, 1], (0, 0));"
        "print({'torch', 'pyarrow', 'pandas', 'botocore', 'tqdm'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(table), capture_output=True
    )
    assert done.stdout == b"set()\n", done.stderr


def test_indexing_subsets_and_sums():
    source = Source(list("abcd"))
    assert (source[-1], source[np.int64(1)], list(source[::-2])) == ("d", "b", ["d", "b"])
    assert list(source.subset([3, -4, 3])) == ["d", "a", "d"]
    assert list(source.subset(np.array([True, False, True, False]))) == ["a", "c"]
    assert list(source.subset([])) == []
    assert list(["z"] + source[:0] + source[:1] + ("y",)) == ["z", "a", "y"]
    with pytest.raises(IndexError):
        source[4]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: File(3), TypeError, "not 3"),
        (lambda: File(""), ValueError, "not ''"),
        (lambda: File("a", -1), ValueError, "start.*-1"),
        (lambda: File("a", 0, 1.5), TypeError, "length.*1.5"),
        (lambda: Source({"a"}), TypeError, "not a set"),
        (lambda: Source(iter("a")), TypeError, "Make a list"),
        (lambda: Source(pd.DataFrame()), TypeError, "manifest"),
        (lambda: Source(["a"], storage_options="x"), TypeError, "must be a dict"),
        (lambda: Source(["a"]).subset([1]), ValueError, "index 1"),
        (lambda: Source(["a"]).subset([0.5]), TypeError, "0.5"),
        (lambda: Source(["a"]).subset([True, True]), ValueError, "mask"),
        (lambda: Source(["a"]).map(3), TypeError, "not 3"),
        (lambda: Source(["a"]).classes, AttributeError, "image_folder"),
        (lambda: Source(["a"]).column("x"), TypeError, "manifest"),
        (lambda: as_source([("a.jpg", 1)], None), ValueError, r"File\(path\).*\(str, int\)"),
    ],
)
def test_mistakes_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_user_code_does_not_run_when_a_dataset_is_made():
    class Lazy:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            raise IndexError("ran")

    for source in Source(Lazy()), Source(range(3)).map(Lazy().__getitem__):
        table = as_source(source + Source(["a"]), None)._table
        assert table.span_table() is None
        assert table.fingerprint()
        with pytest.raises(IndexError, match="ran"):
            list(source)


def test_storage_options_follow_the_source():
    one = Source(["a"], storage_options={"key": "first"})
    assert as_source(one.map(str)[:1] + Source(["b"]), None)._storage_options == {"key": "first"}
    assert as_source(one, {"anon": True})._storage_options == {"anon": True}
    with pytest.raises(ValueError, match="'key'") as caught:
        one + Source(["b"], storage_options={"key": "second"})
    assert "second" not in str(caught.value)


def test_listed_versions_end_with_the_run(tmp_path):
    (tmp_path / "a").write_bytes(b"1")
    listed = files(tmp_path)
    pinned = listed[0]
    pinned._pinned = "v1"
    for source in listed, listed.map(lambda file: file), mix([listed]), listed[:1] + listed:
        assert shipped(source._table).item(0, EPOCH_KEY)._listed
        assert shipped(source)[0]._listed is None
    for file in shipped(pinned), shipped(Source([pinned]))[0]:
        assert file._span()[3:] == (1, None, "v1")
    nested = shipped(Source([Pair(pinned, 0)]))._table.span_table()
    assert nested.spans([0], EPOCH_KEY)[0][0][3:] == (1, None, "v1")


def test_fingerprints_follow_items_and_not_versions_or_signatures(tmp_path):
    def mark(items):
        return Source(items)._table.fingerprint()

    (tmp_path / "a").write_bytes(b"1")
    before = mark(tmp_path)
    (tmp_path / "a").write_bytes(b"22")
    assert mark(tmp_path) == before
    signed = [[f"https://h/{n}?sig={sig}{n}" for n in "ab"] for sig in ("x", "yy")]
    assert mark(signed[0]) == mark(signed[1]) == mark(["https://h/a", "https://h/b"])
    different = [["a", "b"], ["b", "a"], ["ab"], ["s3://b/k?1"], ["s3://b/k?2"], [File("a", 1)]]
    different += [
        [(File("a"), 0)],
        [(File("a"), 1)],
        Source(["a", "b"])[:1],
        Source(["a", "b"])[1:],
    ]
    assert len(set(map(mark, different))) == len(different)


def test_repr_hides_secrets():
    assert repr(File("https://u:pw@h/a?sig=1", 2, 3)) == "File('https://h/a', start=2, length=3)"


WITHOUT_PYARROW = """
import sys, psutil, asyncload
from asyncload import archives, manifest, records

folder = sys.argv[1]
if sys.argv[2] == "installed":
    source = manifest(folder + "/m.csv")
else:
    sys.modules["pyarrow"] = None
    source = manifest(folder + "/m.jsonl") + manifest(folder + "/m.txt")
source += archives(folder + "/a.tar") + records(folder + "/a.tar") + records(folder + "/m.jsonl")
with asyncload.AsyncDataset(source, len, batch_size=None, num_workers=1) as dataset:
    count, helpers = len(list(dataset)), psutil.Process().children(recursive=True)
    mapped = {part.path for helper in helpers for part in helper.memory_maps()}
print(count, len(helpers) > 1, any("pyarrow" in path for path in mapped))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the helpers' memory maps")
@pytest.mark.parametrize(("pyarrow", "count"), [("installed", 4), ("missing", 5)])
def test_helpers_never_load_pyarrow_for_manifests_tars_or_json_lines(tmp_path, pyarrow, count):
    (tmp_path / "m.csv").write_text("path,n\nm.txt,1\n")
    (tmp_path / "m.jsonl").write_text('{"path": "m.txt"}\n')
    (tmp_path / "m.txt").write_text("m.csv\n")
    (tmp_path / "a.tar").write_bytes(tar_of([("a.txt", b"a")]))
    assert (
        run([sys.executable, "-c", WITHOUT_PYARROW, tmp_path, pyarrow]) == f"{count} True False\n"
    )
