"""`records` itself: formats, counts, bad input and saving, with no pipeline."""

import datetime
import decimal
import gzip
import io
import json
import pickle
import shutil
import tarfile
import warnings
import wave
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import asyncload
from asyncload import DecodeError, Source, decoders, records
from asyncload._sources.records import index
from asyncload._sources.source import table_of
from tests.records.shards import CODECS, id_of, lines_of, shard_of, tar_of, write_shards

FIXTURES = Path(__file__).parent / "fixtures"
ENDINGS = ["parquet", "arrow", "jsonl", "jsonl.gz", "jsonl.zst", "tar", "tar.xz", "tar.bz2"]


def blocks(source):
    return table_of(source).blocks.counts.tolist()


def varied(count=50):
    numbers = range(count)
    return pa.table(
        {
            "id": numbers,
            "maybe": [None if n % 3 else n / 2 for n in numbers],
            "nothing": pa.nulls(count),
            "label": pa.array([["cat", "dog", None][n % 3] for n in numbers]).dictionary_encode(),
            "boxes": [[{"x": [n] * k, "tag": None} for k in range(n % 4)] for n in numbers],
            "a.b": [{"c": str(n), "d": {"e": n % 2 == 0}} if n % 5 else None for n in numbers],
            "pairs": pa.array([[("k", n)] for n in numbers], pa.map_(pa.string(), pa.int8())),
            "when": pa.array([n * 10**6 for n in numbers], pa.timestamp("ms", "UTC")),
            "day": [datetime.date(2020, 1, 1 + n % 28) for n in numbers],
            "price": [decimal.Decimal(n) / 100 for n in numbers],
            "vector": pa.array([[n, -n] for n in numbers], pa.list_(pa.float32(), 2)),
            **{f"wide {k}": numbers for k in range(10)},
        }
    )


@pytest.mark.parametrize("columns", [None, ["a.b", "id", "boxes"]])
@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            {"compression": c, "row_group_size": 16}
            for c in ("none", "gzip", "zstd", "lz4", "brotli")
        ),
        {"data_page_version": "2.0", "write_page_index": True, "write_page_checksum": True},
        {"store_schema": False, "use_compliant_nested_type": False, "flavor": None},
        {"use_dictionary": False, "use_deprecated_int96_timestamps": True, "version": "1.0"},
    ],
    ids=str,
)
def test_parquet_rows_equal_pyarrows(tmp_path, options, columns):
    pq.write_table(varied(), path := tmp_path / "rows.parquet", **options)
    expected = pq.ParquetFile(path).read()
    expected = (expected.select(columns) if columns else expected).to_pylist()
    assert repr(list(records(path, columns=columns))) == repr(expected)


def test_rows_that_pandas_wrote_equal_pyarrows(tmp_path):
    frame = varied().drop_columns("pairs").to_pandas()
    frame.to_parquet(tmp_path / "0.parquet")
    frame[:7].to_parquet(tmp_path / "1.parquet")
    frame[:0].to_parquet(tmp_path / "2.parquet")
    expected = [row for n in (0, 1) for row in pq.read_table(tmp_path / f"{n}.parquet").to_pylist()]
    assert list(records(tmp_path)) == expected
    frame.to_feather(path := tmp_path / "frame.feather", chunksize=20)
    assert (
        list(records(path))
        == pa.ipc.open_file(pa.py_buffer(path.read_bytes())).read_all().to_pylist()
    )


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_an_arrow_stream_may_change_its_dictionaries(tmp_path, compression):
    other = varied().set_column(3, "label", pa.array(["emu"] * 50).dictionary_encode())
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(path := tmp_path / "x.arrow", other.schema, options=options) as writer:
        writer.write_table(varied(), 7)
        writer.write_table(other, 7)
    source = records(path, shuffle_bytes="500kB")
    assert list(source) == varied().to_pylist() + other.to_pylist()
    assert 2 < len(blocks(source)) < 16


def test_rows_that_datasets_wrote_equal_pyarrows_and_their_cells_decode(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        datasets = pytest.importorskip("datasets")
    pictures = [Image.new("RGB", (6, 4), (n, 0, 9)) for n in range(12)]
    features = datasets.Features(
        image=datasets.Image(),
        frames=datasets.List(datasets.Image()),
        label=datasets.ClassLabel(names=["cat", "dog"]),
        words=datasets.List(datasets.Value("string")),
    )
    columns = {"image": [*pictures[:-1], None], "frames": [[picture] * 2 for picture in pictures]}
    columns |= {"label": [0, 1] * 6, "words": [["a"], None, []] * 4}
    made = datasets.Dataset.from_dict(columns, features)
    made.to_parquet(tmp_path / "train.parquet", batch_size=5)
    made.save_to_disk(tmp_path / "saved", num_shards=2)
    expected = pq.read_table(tmp_path / "train.parquet").to_pylist()
    assert (
        list(records(tmp_path / "train.parquet")) == expected == list(records(tmp_path / "saved"))
    )
    row = decoders.auto()(expected[3])
    assert row["image"].shape == (3, 4, 6) and row["image"][:, 0, 0].tolist() == [3, 0, 9]
    assert len(row["frames"]) == 2 and (row["frames"][1] == row["image"]).all()
    assert (row["label"], row["words"], decoders.auto()(expected[-1])["image"]) == (1, ["a"], None)


def test_auto_chooses_for_a_cell_by_column_then_path_then_contents():
    with wave.open(sound := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(20))
    row = {
        "mask": {"bytes": b"abc", "path": "1.png"},
        "note": {"bytes": b"hello", "path": "a/B.TXT"},
        "speech": {"bytes": sound.getvalue(), "path": None},
        "other": {"bytes": b"????", "path": "clip_17"},
    }
    decoded = decoders.auto(mask=len, audio=lambda data: "heard")(row)
    assert decoded == {"mask": 3, "note": "hello", "speech": "heard", "other": b"????"}
    with pytest.raises(DecodeError, match=r"column 'image'.*only the path '1\.jpg'.*manifest"):
        decoders.auto()({"image": {"bytes": None, "path": "1.jpg"}})


@pytest.mark.parametrize(("ending", "counts"), [("tar", None), ("tar", 30), ("tgz", None)])
def test_tar_samples_equal_webdatasets(tmp_path, ending, counts):
    import webdataset

    with webdataset.TarWriter(
        str(path := tmp_path / f"0.{ending}"), compress=ending == "tgz"
    ) as tar:
        for n in range(30):
            key = f"{'long folder/' * (n % 2 * 12)}é{n}"
            tar.write({"__key__": key, "cls": n, "Seg.PNG": bytes(n * 99), "txt": "x" * n})
    with open(path, "rb") as stream:
        files = webdataset.tariterators.tar_file_expander([{"url": "", "stream": stream}])
        expected = list(webdataset.tariterators.group_by_keys(files))
    source = records(path, counts=counts, shuffle_bytes="600kB")
    assert list(source) == [{k: v for k, v in s.items() if k != "__url__"} for s in expected]
    assert (len(blocks(source)) > 5) == (ending == "tar" and not counts)
    assert records(path, columns=["cls"])[2] == {"__key__": "é2", "cls": b"2"}


def test_a_tar_is_not_cut_within_a_sample_or_before_a_hard_link(tmp_path):
    names = ["a.x", "b.x", "c.x", "b.y", "d.x", "e.x"]
    (tmp_path / "0.tar").write_bytes(tar_of([(name, name.encode() * 400) for name in names]))
    shutil.copy(tmp_path / "0.tar", tmp_path / "1.tar")
    with tarfile.open(tmp_path / "1.tar", "a") as tar:
        (link := tarfile.TarInfo("f.x")).type, link.linkname = tarfile.LNKTYPE, "a.x"
        tar.addfile(link)
    source = records(tmp_path, shuffle_bytes=1)
    assert blocks(source) == [1, 2, 1, 1, 6]
    assert list(source[1]) == ["__key__", "x", "y"] and source[-1]["x"] == source[0]["x"]


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz"])
def test_json_lines_as_people_save_them(tmp_path, ending):
    rows = [{"id": n, "text": "é\u2028" * (n % 7 * 150)} for n in range(30)]
    lines = [json.dumps(row, ensure_ascii=False).encode() for row in rows]
    data = (
        b"\xef\xbb\xbf"
        + b"\r\n \r\n".join(lines[:15])
        + b"\n\n\n\xef\xbb\xbf"
        + b"\n".join(lines[15:])
    )
    halves = [gzip.compress(data[:999]), gzip.compress(data[999:])]
    (tmp_path / f"0.{ending}").write_bytes(data if ending == "jsonl" else b"".join(halves))
    source = records(tmp_path, shuffle_bytes=1)
    assert list(source) == rows
    assert (len(blocks(source)) > 10) == (ending == "jsonl")


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_source_and_its_views_answer_and_empty_shards_are_ordinary(s3, ending, monkeypatch):
    write_shards(s3.root / "data", ending, [0, 25, 0, 12])
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    source = records("s3://data/", storage_options=s3.storage_options)
    assert (len(source), id_of(source[-1]), id_of(source[3:][0])) == (37, 36, 3)
    assert list(map(int, (source + source[:2]).column("id"))) == [*range(37), 0, 1]
    assert id_of(pickle.loads(pickle.dumps(source))[30]) == 30
    source.save(saved := s3.root / "data" / "saved")
    assert id_of(Source.load(saved, storage_options=s3.storage_options)[26]) == 26
    with pytest.raises(TypeError, match=r"cannot be mapped.*decode="):
        source[:5].map(id_of)
    with pytest.raises(ValueError, match=r"no column 'nope'; the columns are .*'id'"):
        source.column("nope")


def test_a_column_of_parquet_costs_only_its_own_bytes(s3):
    write_shards(s3.root / "data", "parquet", [300], size=2000)
    source = records("s3://data/")
    source[0], s3.reset()
    assert source.column("id").dtype == np.int64 and s3.stats()["bytes"] < 10_000


def words(file):
    for line in file:
        yield from line.split()


def test_read_gets_the_file_inflated_and_its_counts_can_be_saved(s3, tmp_path):
    s3.put("a.txt.zst", CODECS["zst"](b"one two\nthree"))
    s3.put("b.txt", b"four")
    source = records("s3://data/", read=words)
    assert list(source) == [b"one", b"two", b"three", b"four"]
    source.save(tmp_path / "saved")
    with pytest.raises(TypeError, match=r"holds no code.*counts=Source\.load"):
        asyncload.AsyncDataset(loaded := Source.load(tmp_path / "saved"))
    s3.reset()
    assert len(records("s3://data/", read=words, counts=loaded)) == 4 and not s3.stats()["get"]


def test_a_count_is_kept_until_its_shard_or_read_changes(s3, tmp_path):
    write_shards(s3.root / "data", "jsonl.gz", [5, 6, 7])

    def shards_read(**options):
        s3.reset()
        size = len(records("s3://data/", cache_dir=tmp_path, **{"read": words} | options))
        return size, s3.stats()["get"]

    assert [shards_read(), shards_read()] == [(72, 3), (72, 0)]
    assert shards_read(read=lambda file: file) == (18, 3)
    s3.put("001.jsonl.gz", shard_of("jsonl.gz", range(1)))
    assert shards_read() == (52, 1)


@pytest.mark.parametrize("ending", ["parquet", "tar.gz"])
def test_shards_are_counted_at_once(s3, ending):
    write_shards(s3.root / "data", ending, [3] * 12)
    s3.set(latency_ms=150, jitter=0)
    assert len(records("s3://data/")) == 36 and s3.stats()["peak_in_flight"] >= 8


def test_sidecars_spare_the_counting_pass(s3):
    write_shards(s3.root / "data" / "a", "tar", [4, 5], size=9000)
    write_shards(s3.root / "data" / "b", "tar", [6, 7], size=9000)
    s3.put("a/sizes.json", b'\xef\xbb\xbf{"000.tar": 4, "001.tar": "5"}')
    for name, count in [("000", 6), ("001", 7)]:
        s3.put(f"b/{name}_stats.json", json.dumps({"count": 10, "successes": count}).encode())
    assert blocks(records("s3://data/")) == [4, 5, 6, 7] and s3.stats()["bytes"] < 5000
    s3.put("a/sizes.json", b'{"000.tar": -4}')
    with pytest.raises(DecodeError, match=r"sizes\.json.*'000\.tar' is -4"):
        records("s3://data/")


def test_an_estimate_reads_a_few_shards_and_any_that_may_be_empty(s3):
    write_shards(s3.root / "data", "jsonl.gz", [40, 60] * 15 + [0, 2], size=200)
    source = records("s3://data/", counts="estimate")
    assert s3.stats()["get"] == 4 + 2 and blocks(source)[-1] == 2
    assert abs(len(source) - 1502) < 30


def spoiled(ending, how):
    data = shard_of(ending, range(40), 300)
    half = len(data) // 2
    return data[:half] if how == "cut" else data[:half] + b"\xff" * 600 + data[half + 600 :]


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("x.parquet", spoiled("parquet", "cut"), {}, "truncated, encrypted or not Parquet"),
        ("x.parquet", b"PAR1" + bytes(40) + b"\x09\0\0\0PAR1", {}, "truncated or corrupt"),
        (
            "x.parquet",
            b"PAR1\xff" + shard_of("parquet", range(5))[5:],
            {},
            "rows 0 to 4: .*corrupt",
        ),
        ("x.parquet", shard_of("parquet", range(5)), {"counts": 6}, "holds 5 records.*says 6"),
        ("x.parquet", shard_of("parquet", range(5)), {"columns": ["Id"]}, "no column 'Id'.*'id'"),
        ("x.arrow", spoiled("arrow", "cut"), {}, "truncated"),
        ("x.arrow", b"not arrow at all", {}, "corrupt at row 0, or is not Arrow"),
        ("x.jsonl.gz", spoiled("jsonl.gz", "cut"), {}, r"truncated or corrupt at line \d\d"),
        (
            "x.jsonl.zst",
            spoiled("jsonl.zst", "cut"),
            {"counts": 40},
            "truncated or corrupt at line",
        ),
        ("x.jsonl", b'{"a": 1}\n\n{"a": 2,}\n', {}, "line 3 is not JSON.*column"),
        (
            "x.jsonl",
            lines_of(range(99), 99) + b"\xff",
            {"shuffle_bytes": 1},
            "line 100 is not JSON",
        ),
        (
            "x.jsonl",
            b'{"a": 1}\n{"b": 2}',
            {"columns": ["a"]},
            r"line 2 has no 'a'; it has \['b'\]",
        ),
        ("x.jsonl", lines_of(range(3)), {"counts": 2}, "line 1 on: it holds 3 records, where 2"),
        ("x.jsonl", gzip.compress(b"{}"), {}, "compressed. End its name with .gz"),
        ("x.jsonl", "{}\n".encode("utf-16"), {}, "UTF-16"),
        ("x.json", b'[\n  {"a": 1}\n]', {}, "one JSON document.*read=json.load"),
        ("x.json", b'[{"a": 1}, {"a": 2}]', {}, "one JSON document"),
        ("x.jsonl", b"\n \n", {}, ""),
        ("x.tar", spoiled("tar", "cut"), {}, "truncated"),
        ("x.tar", spoiled("tar", "spoil"), {"counts": 40}, "records 0 to 39: .*header at byte"),
        ("x.tar.gz", spoiled("tar.gz", "spoil"), {}, "truncated or corrupt at byte"),
        ("x.csv", b"a,b", {}, "does not end in .parquet.*read="),
        ("x.txt", b"1\n2\nc", {"read": lambda f: map(int, f)}, "read= failed at record 2: ValueE"),
        ("x.txt", b"abc", {"read": lambda f: f.read()}, "must yield records, and returned bytes"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_input_names_the_shard_and_the_place(tmp_path, name, data, options, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(DecodeError, match=f"{name}.*{message}"):
        list(records(tmp_path / name, **options))


def test_shards_must_be_of_one_format_and_have_the_same_columns(tmp_path):
    pq.write_table(pa.table({"a": [1], "b": [2]}), tmp_path / "part-0")
    pq.write_table(pa.table({"b": [3], "a": [4]}), tmp_path / "part-1")
    assert records(tmp_path).column("a").tolist() == [1, 4]
    pq.write_table(pa.table({"a": [5], "c": [6]}), tmp_path / "part-2")
    with pytest.raises(DecodeError, match=r"part-2: its columns differ.*part-0, in \['b', 'c'\]"):
        records(tmp_path)
    assert len(records(tmp_path, columns=["a"])) == 3
    (tmp_path / "x.tar").write_bytes(tar_of([]))
    with pytest.raises(ValueError, match=r"part-0 and .*x\.tar are not of one format"):
        records(tmp_path)


@pytest.mark.parametrize("ending", ["parquet", "jsonl.zst", "tar.gz"])
def test_a_block_may_not_inflate_past_the_limit(tmp_path, ending, monkeypatch):
    monkeypatch.setattr(index, "MAX_BLOCK", 100_000)
    if ending == "parquet":
        pq.write_table(
            pa.table({"a": [bytes(999_999)]}), tmp_path / f"x.{ending}", compression="zstd"
        )
    else:
        (tmp_path / f"x.{ending}").write_bytes(CODECS[ending.partition(".")[2]](b"1\n" * 10**6))
    with pytest.raises(DecodeError, match=rf"x\.{ending}: .*(rows|line|byte) .*limit of 100 kB"):
        records(tmp_path)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"columns": []}, TypeError, "one or more names"),
        ({"columns": ["a"], "read": words}, ValueError, "cannot be used with read="),
        ({"read": "words"}, TypeError, "read must be a function"),
        ({"counts": "guess"}, ValueError, "'estimate'.*'guess'"),
        ({"counts": 1.5}, TypeError, "counts must be an integer"),
        ({"counts": [1, 2]}, ValueError, "2 numbers, and there are 1 shards"),
        ({"shuffle_bytes": "lots"}, ValueError, "shuffle_bytes must be"),
    ],
)
def test_a_bad_argument_is_refused(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        records(write_shards(tmp_path, "jsonl", [1]), **options)


def test_manifest_and_archives_point_here(tmp_path):
    cells = {"image": [{"bytes": b"\xff\xd8", "path": None}], "raw": [b"\xff\xd8"]}
    pq.write_table(pa.table(cells), path := tmp_path / "x.parquet")
    for column in ("image", "image.path", "raw"):
        with pytest.raises(DecodeError, match=r"holds the data itself.*asyncload\.records\(\)"):
            asyncload.manifest(path, column)
    with pytest.raises(DecodeError, match=r"holds the data itself.*asyncload\.records\(\)"):
        asyncload.manifest(path)
    with pytest.raises(DecodeError, match=r"asyncload\.records\(\)"):
        asyncload.archives(write_shards(tmp_path / "tars", "tar.gz", [1]))


def test_version_1_of_saved_records_and_of_a_cached_index_still_opens():
    """Both were made from `rows-v1.parquet`, on a server that is gone."""
    source, path = Source.load(FIXTURES / "records-v1.source"), FIXTURES / "rows-v1.parquet"
    table = table_of(source)
    [(url, size, _, _, *rest)] = table.blocks.state()["shards"]
    assert (url, size) == ("s3://data/rows.parquet", path.stat().st_size)
    table.blocks = table.blocks.replace(shards=[(str(path), size, None, None, *rest)])
    assert list(source) == pq.read_table(path, columns=["id", "data"]).to_pylist()
    kept = index.ShardIndex.loads((FIXTURES / "index-v1.json").read_bytes())
    assert kept.blocks == [table_of(source).blocks.entry(n) for n in range(2)]
    assert [kept.head] == table_of(source).blocks.heads
    assert index.ShardIndex.loads(b'[2, [], "", null]') is index.ShardIndex.loads(b"\xff") is None
