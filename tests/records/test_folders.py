"""Folders and shards as other tools write them."""

import base64
import bz2
import datetime
import importlib.util
import io
import json
import lzma
import pickle
import subprocess
import sys
import tarfile
import textwrap
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncload
from asyncload import DecodeError, Source, records
from asyncload._sources.source import table_of
from tests.records.shards import CODECS, lines_of, tar_of

LABELS = ["cat", "a b/c=é%", None, "cat"]
TABLE = pa.table(
    {
        "id": [0, 1, 2, 3],
        "label": LABELS,
        "year": [2020, -1, 2020, 7],
        "day": [datetime.date(2020, 1, n) for n in (1, 2, 2, 3)],
        "code": ["007", "8", "8", "9"],
        "flag": [True, False, True, True],
        "score": [0.5, 1.0, 1.0, 2.5],
        "wide": [2**40, 1, 1, 2],
        "when": [datetime.datetime(2020, 1, 1, n) for n in (1, 2, 2, 3)],
    }
)
KEYS = TABLE.column_names[1:]


def parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def arrow(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_stream(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as out:
        out.write_table(table)


def tar(*names):
    return tar_of([(name, b"x") for name in names])


def batches(pattern, **options):
    options = {"batch_size": 16, "num_workers": 0} | options
    with asyncload.AsyncDataset(records(pattern), **options) as loader:
        return list(loader)


def rows(pattern, **options):
    """Through a pipeline, which must agree with indexing."""
    loaded = [row for batch in batches(pattern, collate_fn=list, **options) for row in batch]
    assert loaded == list(records(pattern))
    return loaded


def by_id(found):
    """As text, so that 1, 1.0 and True differ."""
    return [repr(sorted(row.items())) for row in sorted(found, key=lambda row: row["id"])]


def imported(name):
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip(name)


# The real writers.


def test_folders_that_datasets_wrote(tmp_path):
    datasets = imported("datasets")
    made = datasets.Dataset.from_dict({"id": range(6)})
    datasets.DatasetDict(train=made, extra=made.select([1])).save_to_disk(
        tmp_path, num_shards={"train": 2, "extra": 1}
    )
    saved = datasets.load_from_disk(tmp_path / "train")
    saved.map(lambda row: {"id": -1}), saved.shuffle(0)
    assert len(list(tmp_path.glob("train/cache-*.arrow"))) == 2
    (tmp_path / "train/tmpa1b2c3d4").write_bytes(b"half of a map")
    for pattern in "train", "train/*", "train/*.arrow":
        assert list(records(tmp_path / pattern)) == saved.to_list()
    for pattern in "", "*/*.arrow":
        with pytest.raises(DecodeError, match=r"different splits.*\['extra', 'train'\]"):
            records(tmp_path / pattern)
    assert len(records(tmp_path / "{train,extra}")) == 7
    (tmp_path / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(DecodeError, match=r"state\.json.*00001-of-00002\.arrow, which is missing"):
        records(tmp_path / "train")
    assert len(records(tmp_path / "train/data-00000-*")) == 3


def test_partitions_that_pyarrow_wrote(tmp_path):
    pq.write_to_dataset(TABLE, tmp_path, partition_cols=KEYS)
    expected = imported("pyarrow.dataset").dataset(tmp_path, partitioning="hive").to_table()
    assert by_id(rows(tmp_path)) == by_id(expected.to_pylist())


def test_partitions_that_pandas_wrote(tmp_path):
    pandas = imported("pandas")
    frame = TABLE.select(["id", "year", "code", "day"]).to_pandas()
    frame.to_parquet(tmp_path, partition_cols=["year", "code", "day"])
    assert by_id(records(tmp_path)) == by_id(pandas.read_parquet(tmp_path).to_dict("records"))


def read_back_by(library, folder, code):
    """What `code` leaves in `found`. These libraries keep threads, so it gets a process."""
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    start = f"import pickle, sys, {library}\ntable, keys = pickle.load(sys.stdin.buffer)\n"
    script = f"{start}{textwrap.dedent(code)}\nsys.stdout.buffer.write(pickle.dumps(found))"
    options = {"input": pickle.dumps((TABLE, KEYS)), "cwd": folder, "stdout": subprocess.PIPE}
    done = subprocess.run([sys.executable, "-c", script], check=True, **options)
    return pickle.loads(done.stdout)


def test_partitions_and_arrow_files_that_polars_wrote(tmp_path):
    """No stream starts at byte 8 of its files, nor of those of arrow-rs."""
    code = """
        frame = polars.from_arrow(table)
        frame.write_parquet("table", partition_by=keys)
        found = {"table": polars.read_parquet("table").to_dicts()}
        frame = frame.with_columns(polars.col("label", "code").cast(polars.Categorical))
        for how in "uncompressed", "zstd":
            frame.write_ipc(f"{how}.arrow", compression=how)
            found[f"{how}.arrow"] = polars.read_ipc(f"{how}.arrow").to_dicts()
        frame.write_ipc_stream("stream.arrow")
        found["stream.arrow"] = polars.read_ipc_stream("stream.arrow").to_dicts()
        """
    for name, expected in read_back_by("polars", tmp_path, code).items():
        assert len(expected) == 4 and by_id(records(tmp_path / name)) == by_id(expected)


def test_partitions_that_duckdb_wrote(tmp_path):
    code = """
        database = duckdb.connect(config={"autoinstall_known_extensions": False})
        database.register("made", table)
        database.execute(f"copy made to 'table' (format parquet, partition_by {tuple(keys)})")
        result = database.execute("from 'table/**/*.parquet'")
        names = [column[0] for column in result.description]
        found = [dict(zip(names, row)) for row in result.fetchall()]
        """
    expected = read_back_by("duckdb", tmp_path, code)
    assert len(expected) == 4 and by_id(records(tmp_path / "table")) == by_id(expected)


# What lies beside the shards.


def test_cache_files_of_datasets_are_not_shards(tmp_path):
    arrow(tmp_path / "data-00000-of-00001.arrow", pa.table({"x": [1, 2]}))
    arrow(tmp_path / "cache-0123456789abcdef.arrow", pa.table({"x": [10, 20]}))
    assert list(records(tmp_path)) == [{"x": 1}, {"x": 2}]
    arrow(tmp_path / "data-00000-of-00002.arrow", pa.table({"x": [5]}))  # from an earlier save
    listed = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
    (tmp_path / "state.json").write_text(json.dumps(listed))
    assert rows(tmp_path) == [{"x": 1}, {"x": 2}]
    assert list(records(tmp_path / "cache-*.arrow")) == [{"x": 10}, {"x": 20}]


@pytest.mark.parametrize(
    "name",
    [
        "_temporary/0/_temporary/attempt_1/part-00000.parquet",
        "_staging/part-00000.parquet",
        "_part-00001.parquet",
        ".spark-staging-1/part-00000.parquet",
        "part-00001.parquet._COPYING_",
        "_committed_123",
    ],
)
def test_hidden_and_temporary_files_are_not_shards(tmp_path, name):
    parquet((folder := tmp_path / "_runs") / "part-00000.parquet", x=[1, 2])
    parquet(folder / name, x=[3])
    for pattern in folder, folder / "**/*.parquet":
        assert list(records(pattern)) == [{"x": 1}, {"x": 2}]
    assert list(records(folder / name)) == [{"x": 3}]


def test_a_tar_or_a_file_for_read_may_start_with_an_underscore(tmp_path):
    (tmp_path / "_temporary").mkdir()
    for name in "a.tar", "_b.tar", "_temporary/a.tar":
        (tmp_path / name).write_bytes(tar("0.txt"))
    assert len(records(tmp_path)) == len(records(tmp_path, read=lambda file: [0])) == 2


@pytest.mark.parametrize("pattern", ["", "**/*.parquet", "{folder}*.parquet", "../*/{folder}*"])
@pytest.mark.parametrize(
    ("kind", "log", "folder"),
    [
        ("Delta", "_delta_log/00000000000000000000.json", ""),
        ("Delta", "_delta_log/00000000000000000000.json", "day=1/hour=2/"),
        ("Hudi", ".hoodie/hoodie.properties", "asia/"),
        ("Iceberg", "metadata/00001-abc.metadata.json", "data/day=1/"),
    ],
)
def test_a_table_with_a_log_is_refused_by_name(tmp_path, kind, log, folder, pattern):
    table = tmp_path / "table"
    parquet(table / folder / "part-old.parquet", x=[1, 2])
    parquet(new := table / folder / "part-new.parquet", x=[1, 20])
    (table / log).parent.mkdir()
    (table / log).write_text("{}")
    with pytest.raises(DecodeError, match=f"table/ is an? {kind}.*list of its current files"):
        records(f"{table}/{pattern.format(folder=folder)}")
    assert list(records([new])) == [{"x": 1}, {"x": 20}]


def test_a_table_is_found_in_a_bucket_and_at_its_root(s3, tmp_path):
    parquet(s3.root / "data/part-0.parquet", x=[1])
    assert len(records("s3://data/*.parquet")) == 1
    s3.put("_delta_log/0.json", b"{}")
    with pytest.raises(DecodeError, match="s3://data/ is a Delta"):
        records("s3://data/*.parquet")


@pytest.mark.parametrize(
    "form", ["{}/data-00000-of-00001.arrow", "data/{}-00000-of-00001.arrow", "imdb-{}.arrow"]
)
def test_splits_are_merged_only_when_each_is_named(tmp_path, form):
    for split in "train", "test":
        arrow(tmp_path / form.format(split), pa.table({"x": [1]}))
    for pattern in "", "**/*.arrow":
        with pytest.raises(DecodeError, match=r"different splits.*'train'"):
            records(tmp_path / pattern)
    each = [tmp_path / form.format(split).replace(".arrow", ".*") for split in ("train", "test")]
    assert len(records(each)) == len(records(tmp_path / form.format("{train,test}"))) == 2


# Hive's columns.


def test_hive_partitions_give_their_column(tmp_path):
    table = tmp_path / "lr=0.1"
    parquet(table / "split=test/label=dog/0.parquet", x=[2])
    parquet(table / "split=train/label=cat/0.parquet", x=[1])
    expected = [
        {"x": 2, "split": "test", "label": "dog"},
        {"x": 1, "split": "train", "label": "cat"},
    ]
    assert rows(table) == list(records([table / "split=test", table / "split=train"])) == expected
    assert list(records(table / "split=train")) == [{"x": 1, "label": "cat"}]
    assert [*records(table, columns=["label", "x"])[0].items()] == [("label", "dog"), ("x", 2)]
    labels = records(table, columns=["label"])
    with asyncload.AsyncDataset(labels, batch_size=2, num_workers=0) as loader:
        assert list(loader) == [{"label": ["dog", "cat"]}]
    records(table).save(tmp_path / "saved")
    saved = Source.load(tmp_path / "saved")
    assert list(saved) == expected and saved.column("label").tolist() == ["dog", "cat"]


@pytest.mark.parametrize("ending", ["jsonl", "arrow"])
def test_other_formats_have_partitions_too(tmp_path, ending):
    for n in 1, 2:
        arrow(path := tmp_path / f"n={n}/0.{ending}", pa.table({"id": [n], "text": [""]}))
        if ending == "jsonl":
            path.write_bytes(lines_of([n]))
    assert list(records(tmp_path, columns=["n", "id"])) == [{"n": n, "id": n} for n in (1, 2)]
    assert records(tmp_path).column("n").tolist() == [1, 2]


# Tars.


def test_a_member_that_the_first_sample_lacks_is_not_dropped(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar("a.1.jpg", "b.1.jpg", "b.2.jpg"))
    with pytest.raises(DecodeError, match=r"only some samples have sample\['2\.jpg'\]"):
        batches(tmp_path)


@pytest.mark.parametrize("extra", [{}, {"failed_to_subsample": 0}])
def test_video2dataset_shards_with_a_failed_download_are_read(tmp_path, extra):
    """It keeps the caption, and does not count it among the successes."""
    (tmp_path / "00000.tar").write_bytes(tar("0.mp4", "0.txt", "1.txt", "2.mp4", "2.txt"))
    (tmp_path / "00000_stats.json").write_text(json.dumps({"count": 3, "successes": 2} | extra))
    assert [row["__key__"] for row in rows(tmp_path / "*.tar") if "mp4" in row] == ["0", "2"]


@pytest.mark.parametrize("codec", [None, "gz"])
def test_tars_that_cat_joined_and_symbolic_links_lose_nothing(tmp_path, codec):
    with tarfile.open(fileobj=(linked := io.BytesIO(tar_of([("f.x", b"f")]))), mode="a") as out:
        (link := tarfile.TarInfo("g.x")).type, link.linkname = tarfile.SYMTYPE, "f.x"
        out.addfile(link)
    parts = [tar_of([(f"{key}.x", key.encode()) for key in keys]) for keys in ("abc", "de")]
    for name, tars in ("0", parts), ("1", [*parts, linked.getvalue()]):
        data = b"".join(map(CODECS[codec], tars) if codec else tars)
        (tmp_path / f"{name}.{'tgz' if codec else 'tar'}").write_bytes(data)
    source = records(tmp_path, shuffle_bytes="128kB")
    assert b"".join(row["x"] for row in source) == b"abcde" + b"abcdeff"


@pytest.mark.parametrize("codec", [None, "gz"])
def test_a_tar_needs_no_end_blocks_after_a_whole_sample(tmp_path, codec):
    def keys(size):
        data = tar("a.x", "a.y", "b.x", "b.y")[:size]
        path = tmp_path / ("0.tgz" if codec else "0.tar")
        path.write_bytes(CODECS[codec](data) if codec else data)
        return [row["__key__"] for row in records(path)]

    assert keys(4096) == ["a", "b"]
    for size in 3072, 3584, 3600:
        with pytest.raises(DecodeError, match="truncated"):
            keys(size)


# Compressed streams.


def test_xz_with_padding_between_its_streams(tmp_path):
    (tmp_path / "0.jsonl.xz").write_bytes(lzma.compress(b"1\n") + bytes(4) + lzma.compress(b"2\n"))
    assert rows(tmp_path) == [1, 2]


@pytest.mark.parametrize("codec", CODECS)
def test_a_later_stream_is_read_or_is_an_error(tmp_path, codec):
    first, second = CODECS[codec](lines_of(range(3), 99_999)), CODECS[codec](lines_of([3]))
    (path := tmp_path / f"0.jsonl.{codec}").write_bytes(first + second)
    assert records(path).column("id").tolist() == [0, 1, 2, 3]
    for damaged in b"?" + second[1:], second[:3], second[:-2]:
        path.write_bytes(first + damaged)
        with pytest.raises(DecodeError, match="truncated or corrupt at line"):
            records(path)


@pytest.mark.parametrize("ending", ["jsonl", "json.bz2"])
def test_a_line_may_be_a_list_of_messages(tmp_path, ending):
    data = b'[{"role": "user", "content": "hi"}]\n' * 5
    (path := tmp_path / f"chat.{ending}").write_bytes(
        data if ending == "jsonl" else bz2.compress(data)
    )
    assert list(records(path)) == [[{"role": "user", "content": "hi"}]] * 5


# Arrow and Parquet.


def test_an_empty_batch_with_a_union_column_does_not_end_the_worker(tmp_path):
    either = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([7]), pa.array(["a"])])
    batch = pa.record_batch({"value": either})
    with pa.ipc.new_stream(tmp_path / "0.arrow", batch.schema) as out:
        out.write_batch(batch.slice(0, 0))
        out.write_batch(batch)
    assert rows(tmp_path, num_workers=1) == [{"value": 7}]


@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_in_the_framing_of_before_0_15(tmp_path, writer):
    table, options = pa.table({"x": [1, 2]}), pa.ipc.IpcWriteOptions(use_legacy_format=True)
    with writer(tmp_path / "0.arrow", table.schema, options=options) as out:
        out.write_table(table, 1)
    assert rows(tmp_path) == [{"x": 1}, {"x": 2}]


def test_arrow_with_an_interval_column(tmp_path):
    table = pa.table({"wait": pa.array([(1, 2, 3)], pa.month_day_nano_interval())})
    arrow(tmp_path / "0.arrow", table)
    assert tuple(rows(tmp_path)[0]["wait"]) == (1, 2, 3)


def test_a_feather_file_cut_between_batches_is_an_error(tmp_path):
    """As a writer that was killed leaves it."""
    table, out = pa.table({"id": range(200)}), io.BytesIO()
    writer = pa.ipc.new_file(out, table.schema)
    writer.write_table(table[:100], 50)
    (tmp_path / "0.feather").write_bytes(out.getvalue())
    with pytest.raises(DecodeError, match=r"0\.feather.*no footer"):
        records(tmp_path)


def test_arrow_streams_that_cat_joined_are_refused(tmp_path):
    arrow(path := tmp_path / "0.arrow", pa.table({"x": [1, 2]}))
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(DecodeError, match="ends at row 2, and more follows"):
        records(path)


@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_small_arrow_batches_do_not_cost_a_request_each(s3, writer):
    table = pa.table({"id": range(200), "data": [bytes(50_000)] * 200})
    with writer(s3.root / "data/0.arrow", table.schema) as out:
        out.write_table(table, 1)
    source = records("s3://data/0.arrow")
    assert s3.stats()["get"] < 10 and source.column("id").tolist() == list(range(200))


def test_the_headers_of_an_arrow_files_large_batches_are_read_at_once(s3):
    table = pa.table({"id": range(12), "data": [bytes(600_000)] * 12})
    with pa.ipc.new_file(s3.root / "data/0.arrow", table.schema) as out:
        out.write_table(table, 1)
    s3.set(latency_ms=150, jitter=0)
    source, stats = records("s3://data/0.arrow"), s3.stats()
    assert stats["peak_in_flight"] >= 8 and stats["bytes"] < 200_000
    assert source.column("id").tolist() == list(range(12))


@pytest.mark.parametrize("deltas", [False, True])
def test_a_block_fetches_only_the_dictionaries_in_force(tmp_path, deltas):
    words = [[f"{n}-{k}" * 99 for k in range(20)] for n in range(30)]
    if deltas:
        words = [sum(words[: n + 1], []) for n in range(4)]  # noqa: RUF017
    made = [pa.record_batch({"w": pa.array(part).dictionary_encode()}) for part in words]
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=deltas)
    with pa.ipc.new_stream(path := tmp_path / "0.arrow", made[0].schema, options=options) as out:
        for batch in made:
            out.write_batch(batch)
    assert [row["w"] for row in records(path)] == [word for part in words for word in part]
    assert deltas or table_of(records(path)).blocks.stored.sum() < path.stat().st_size


def test_a_dotted_column_beside_a_struct(tmp_path):
    parquet(tmp_path / "0.parquet", **{"a": [{"b": 1}], "a.b": [2]})
    assert list(records(tmp_path, columns=["a.b"])) == [{"a.b": 2}]
    assert list(records(tmp_path, columns=["a"])) == [{"a": {"b": 1}}]


def test_an_encrypted_column_is_refused_and_the_others_are_read(tmp_path):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Plain(encryption.KmsClient):
        def wrap_key(self, key, name):
            return base64.b64encode(key)

    settings = encryption.EncryptionConfiguration(
        "footer", column_keys={"key": ["secret"]}, plaintext_footer=True
    )
    factory = encryption.CryptoFactory(lambda _: Plain())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    table = pa.table({"id": [1], "secret": [2]})
    pq.write_table(table, tmp_path / "0.parquet", encryption_properties=properties)
    with pytest.raises(DecodeError, match=r"'secret' is encrypted.*columns="):
        records(tmp_path)
    assert list(records(tmp_path, columns=["id"])) == [{"id": 1}]


def test_a_row_group_that_is_one_dictionary_page_is_one_block(tmp_path):
    """pyarrow's defaults put large values so, with no page index to find a row by."""
    values = [n.to_bytes(2) * 5500 for n in range(400)]
    parquet(tmp_path / "0.parquet", data=values)
    source = records(tmp_path)
    assert table_of(source).blocks.counts.tolist() == [400]
    assert [row["data"] for row in source] == values
