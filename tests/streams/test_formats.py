"""A stream gives what `records` or the source gives: each once a lap, and alike from any place."""

import contextlib
import dataclasses
import datetime
import io
import json
import pickle
import random
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import asyncload
from asyncload import DecodeError, File, Source, records, stream
from asyncload._order.lanes import Place
from asyncload._sources.file import files_in, fill
from asyncload._sources.streams import blocks
from asyncload._sources.streams.lanes import LaneSpec, weight
from tests.loader.work import write_files
from tests.records.shards import CODECS, lines_of, parquet_of, tar_of, write_shards
from tests.streams.reading import (  # noqa: F401
    LocalReads,
    chunks,
    in_order,
    lap,
    records_in,
    small_blocks,
)

pytestmark = pytest.mark.usefixtures("small_blocks")


def check(given, expected):
    assert repr(in_order(given)) == repr(expected)
    for lanes, seed, strands in (1, 1, 3), (5, 2, 1):
        found, _ = lap(given, lanes, seed, strands=strands)
        assert sorted(map(repr, found)) == sorted(map(repr, expected))


def check_shards(pattern, **options):
    expected = list(records(pattern, **options))
    check(stream(pattern, **options), expected)
    return expected


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return str(path)


@pytest.mark.parametrize("ending", ["parquet", "arrow", "jsonl", "tar", "jsonl.zst", "tar.gz"])
def test_shards_of_any_sizes(tmp_path, ending):
    assert len(check_shards(write_shards(tmp_path, ending, [31, 0, 1, 12, 2], 120))) == 46


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("kind", ["jsonl", "tar"])
def test_several_compressed_streams_cut_anywhere(tmp_path, kind, codec):
    members = [(f"{n}.bin", random.Random(n).randbytes(300)) for n in range(20)]
    data = lines_of(range(20), 400) if kind == "jsonl" else tar_of(members)
    parts = data[:777], b"", data[777:5000], data[5000:]
    path = put(tmp_path / f"a.{kind}.{codec}", b"".join(map(CODECS[codec], parts)))
    assert len(check_shards(path)) == 20


# Parquet and Arrow


def rich_table(count):
    numbers = range(count)
    image = {"bytes": pa.binary(), "path": pa.string()}
    table = pa.table(
        {
            "id": numbers,
            "kind": pa.array([f"k{n % 7}" for n in numbers]).dictionary_encode(),
            "nested": [{"a": [n] * (n % 3), "b": {"c": None if n % 2 else "x"}} for n in numbers],
            "when": pa.array(numbers, pa.timestamp("ms", "UTC")),
            "image": pa.array([{"bytes": bytes([n]) * 40} for n in numbers], pa.struct(image)),
        }
    )
    notes = {"info": {"features": {"image": {"_type": "Image"}}}}
    return table.replace_schema_metadata({"huggingface": json.dumps(notes)})


def write_table(path, table, rows):
    new = {"file": pa.ipc.new_file, "stream": pa.ipc.new_stream}.get(path.stem, pq.ParquetWriter)
    with new(path, table.schema) as writer:
        for at in range(0, len(table), rows):
            writer.write_table(table.slice(at, rows))
            writer.write_table(table.slice(0, 0))
    return str(path)


@pytest.mark.parametrize("name", ["a.parquet", "file.arrow", "stream.arrow"])
@pytest.mark.parametrize(("rows", "columns"), [(4, None), (60, ["image", "kind"])])
def test_tables_in_many_groups_or_one(tmp_path, name, rows, columns):
    path = write_table(tmp_path / name, rich_table(60), rows)
    assert len(check_shards(path, columns=columns)) == 60
    assert in_order(stream(path))[0]["image"].feature == {"_type": "Image"}


@pytest.mark.parametrize("deltas", [False, True])
@pytest.mark.parametrize("hidden", [False, True])
def test_an_arrow_stream_whose_dictionary_changes(tmp_path, deltas, hidden):
    def batch(n):
        words = [f"w{k}" for k in range(0 if deltas else n, n + 2)]
        column = pa.DictionaryArray.from_arrays([len(words) - 1, 0] * 8, words)
        if hidden:
            column = pa.ExtensionArray.from_storage(pa.opaque(column.type, "t", "v"), column)
        return pa.record_batch({"word": column})

    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=deltas)
    with pa.ipc.new_stream(tmp_path / "a.arrow", batch(0).schema, options=options) as writer:
        for n in range(12):
            writer.write_batch(batch(n // 4))
    assert len(check_shards(tmp_path / "a.arrow")) == 192


@pytest.mark.parametrize("columns", [None, ["day", "id"], ["n"]])
def test_hive_partitions_have_one_type_whoever_wrote_each_shard(tmp_path, columns):
    for n in range(3):
        data = parquet_of(range(10 * n, 10 * n + 10))
        data = data.replace(b"parquet-cpp", b"other-maker") if n else data
        put(tmp_path / f"n={n}" / f"day=2024-01-0{n + 1}" / "a.parquet", data)
    check_shards(tmp_path, columns=columns)


def test_hive_partitions_of_lines(tmp_path):
    for n in range(3):
        put(tmp_path / f"day=2024-01-0{n + 1}" / "a.jsonl", lines_of([n]) + b"\n")
    assert check_shards(tmp_path)[0]["day"] == datetime.date(2024, 1, 1)


# JSON Lines


@pytest.mark.parametrize("seed", range(6))
def test_lines_of_any_length_and_ending(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(blocks, "_BLOCK", 40)
    monkeypatch.setattr(blocks, "_LINE_SLACK", 5)
    draw, lines = random.Random(seed), [b"\xef\xbb\xbf" * (seed % 2)]
    for n in range(30):
        value = {"id": n, "text": "é" * draw.choice([0, 1, 7, 8, 9, 100])}
        lines += json.dumps(draw.choice([value, value, n]), ensure_ascii=False).encode(), b""
        lines[-1] = draw.choice([b"\n", b"\r\n", b"\n\n", b"\n \t\r\n", b"\n" * 90])
    data = b"".join(lines[: -1 if seed % 3 else None])
    name, data = ("a.jsonl", data) if seed < 4 else ("a.jsonl.gz", CODECS["gz"](data))
    assert len(check_shards(put(tmp_path / name, data))) == 30


def test_lines_that_are_lists_and_chosen_keys(tmp_path):
    chats = b"\n" + b"".join(b'[{"say": "%s"}]\n' % (b"x" * n) for n in range(200, 230))
    assert len(check_shards(put(tmp_path / "a.jsonl", chats))) == 30
    check_shards(put(tmp_path / "b.jsonl", lines_of(range(40), 50)), columns=["id"])


DOCUMENT = [{"id": n, "tags": ["a", "b"]} for n in range(200)]


@pytest.mark.parametrize(
    ("name", "data", "fix"),
    [
        ("a.json", json.dumps(DOCUMENT, indent=1).encode(), "read=json.load"),
        ("a.json", json.dumps(DOCUMENT).replace("}, ", "},\n").encode(), "read=json.load"),
        ("a.json.gz", CODECS["gz"](json.dumps(DOCUMENT).encode() + b"\n"), "read=json.load"),
        ("a.jsonl", lines_of(range(200)).decode().encode("utf-16"), "Save it as UTF-8"),
        ("a.jsonl", CODECS["gz"](lines_of(range(200), 80)), "End its name with .gz"),
    ],
    ids=["indented", "by line", "one line", "utf-16", "gzip"],
)
def test_every_lane_refuses_what_is_not_json_lines(tmp_path, name, data, fix):
    given = stream(put(tmp_path / name, data))
    for lane in range(3):
        with pytest.raises(DecodeError, match=fix):
            next(chunks(given, LaneSpec(0, lane, 3, 1, True), size=1))


# Tar


def tar_with(members, format=tarfile.PAX_FORMAT, **options):
    """A member is a name and its bytes, or a name, a type and a target."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=format, **options) as tar:
        for name, data, *target in members:
            member = tarfile.TarInfo(name)
            if target:
                member.type, member.linkname = data, target[0]
            else:
                member.size = len(data)
            tar.addfile(member, None if target else io.BytesIO(data))
    return out.getvalue()


def pairs(numbers, folder=""):
    return [(f"{folder}{n}.{e}", b"%d" % n * (1 + 60 * n)) for n in numbers for e in ("a", "B.c")]


def without_end(data):
    return data[: -(-len(data.rstrip(b"\0")) // 512) * 512]


JUNK = [("d", tarfile.DIRTYPE, ""), ("README", b"x"), ("._1.a", b"x"), ("__MACOSX/1.a", b"x")]
TARS = {
    "pax": tar_with(pairs(range(8), "é" * 80 + "/"), pax_headers={"comment": "git"}),
    "gnu": tar_with(pairs(range(8), "x" * 200 + "/"), tarfile.GNU_FORMAT),
    "ustar": tar_with(pairs(range(8), "x" * 120 + "/"), tarfile.USTAR_FORMAT),
    "junk": tar_with([m for pair in pairs(range(8)) for m in (*JUNK, pair)] + JUNK),
    "joined": tar_with(pairs(range(5))) + tar_with([]) + tar_with(pairs(range(3))),
    "no end": without_end(tar_with(pairs(range(8)))),
    "no end, and an early sample as short": without_end(tar_with(pairs(range(9))[1:-1])),
    "links": tar_with(
        member
        for n in range(8)
        for member in [
            (f"{n}.a", tarfile.SYMTYPE, f"{n}.b"),
            (f"{n}.b", b"%d" % n),
            (f"{n}.c", tarfile.LNKTYPE, f"{n}.b"),
        ]
    ),
    "a key again": tar_with([*pairs(range(7)), ("0.other", b""), ("0.a", b"")]),
}


@pytest.mark.parametrize("name", TARS)
def test_tars(tmp_path, name):
    assert len(check_shards(put(tmp_path / "a.tar", TARS[name]))) >= 8


def test_chosen_extensions_and_a_small_tar_in_any_order(tmp_path, monkeypatch):
    check_shards(put(tmp_path / "a.tar", TARS["pax"]), columns=["b.c"])
    monkeypatch.setattr(blocks, "_BLOCK", 100_000)
    members = [*sorted(pairs(range(8)), key=lambda m: m[0][2:]), ("9.a", tarfile.LNKTYPE, "0.a")]
    assert len(check_shards(put(tmp_path / "b.tar", tar_with(members)))) == 9


@pytest.mark.parametrize(
    ("members", "fix"),
    [
        (sorted(pairs(range(30)), key=lambda m: m[0].endswith("a")), "'0.a' lies apart.*--sort"),
        ([*pairs(range(8)), ("9.a", tarfile.LNKTYPE, "0.a")], "'9.a' links.*--hard-dereference"),
        ([("9.a", tarfile.SYMTYPE, "7.a"), *pairs(range(8))], "'9.a' links.*tar -h"),
    ],
)
def test_a_tar_that_cannot_be_read_in_order_is_refused(tmp_path, monkeypatch, members, fix):
    monkeypatch.setattr(blocks, "_KEYS_KEPT", 4)
    path = put(tmp_path / "a.tar", tar_with(members))
    with pytest.raises(DecodeError, match=rf"a\.tar.*{fix}.*stream\(records\("):
        in_order(stream(path), skips=True)
    assert in_order(stream(records(path))) == list(records(path))


def test_a_tar_in_no_order_is_refused_before_half_a_sample_is_given(tmp_path):
    members = [(f"{n % 20}.{'ab'[(n + n // 20) % 2]}", b"x") for n in range(40)]
    with pytest.raises(DecodeError, match="lies apart"):
        next(chunks(stream(put(tmp_path / "a.tar", tar_with(members))), size=1))
    unlike = tar_with((f"{n}.{'ab'[n % 2]}", b"x") for n in range(20))
    assert len(check_shards(put(tmp_path / "b.tar", unlike))) == 20
    found, faults = lap(stream(put(tmp_path / "c.tar", unlike[:15_000])), 1, 0, size=1, skips=True)
    assert len(found) == 14 and len(faults) == 1


@pytest.mark.parametrize("zeros", [0, 2048])
def test_a_tar_that_stops_after_an_extended_header_is_refused(tmp_path, zeros):
    path = put(tmp_path / "a.tar", tar_with([("a.a", b""), ("é.a", b"")])[:1536] + bytes(zeros))
    for read in records, lambda path: in_order(stream(path)):
        with pytest.raises(DecodeError, match="stops at byte 1,536, within a member's headers"):
            read(path)


def test_a_tar_that_ends_in_many_zeros_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("asyncload._sources.archives.tar._MAX_PADDING", 20_000)
    path = put(tmp_path / "a.tar", (data := without_end(TARS["gnu"])) + bytes(30_000))
    with pytest.raises(DecodeError, match=f"ends at byte {len(data):,}.*partly downloaded"):
        in_order(stream(path))


def test_a_tar_that_stops_within_a_sample_is_told_from_any_place(tmp_path):
    path = put(tmp_path / "a.tar", without_end(tar_with(pairs(range(9))[:-1])))
    found, faults = lap(stream(path), 1, 0, size=1, skips=True)
    assert {len(record) for record in found} == {3}
    assert len(faults) == 1 and "stops within the sample '8'" in faults[0]


# The user's `read`

FIRST, TWIN = random.Random(0), random.Random(0)


def drawing(file):
    for line in file:
        if FIRST.random() < 0.8:
            yield line[:12], random.random(), np.random.random(), TWIN.random()


def backwards(file):
    for at in range(file.seek(0, io.SEEK_END) - 50, 0, -97):
        file.seek(at)
        yield file.read(20), file.seek(-5, io.SEEK_CUR), file.tell()
    yield file.seek(-(10**9), io.SEEK_END), len(file.read(2**50)), file.name


def as_text(file):
    with io.TextIOWrapper(file, encoding="utf-8") as text:
        yield from map(str.strip, text)


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz"])
@pytest.mark.parametrize("read", [drawing, backwards, as_text])
def test_a_read_that_draws_or_seeks(tmp_path, read, ending):
    check_shards(write_shards(tmp_path, ending, [40, 3, 0, 20], 150), read=read)
    assert FIRST.getstate() == TWIN.getstate() == random.Random(0).getstate()


def unzipped(file):
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        yield from map(archive.read, random.sample(names, len(names)))


def zipped(count):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for n in range(count):
            archive.writestr(f"{n}.bin", random.Random(n).randbytes(500))
    return out.getvalue()


def saved(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def untarred(file):
    with tarfile.open(fileobj=file) as tar:
        yield from (tar.extractfile(member).read() for member in tar)


@pytest.mark.parametrize("codec", ["", "zst"])
@pytest.mark.parametrize(
    ("read", "data"),
    [
        (json.load, json.dumps(DOCUMENT[:50]).encode()),
        (pickle.load, pickle.dumps(DOCUMENT[:50])),
        (np.load, saved(np.arange(900).reshape(30, 30))),
        (unzipped, zipped(12)),
        (untarred, TARS["gnu"]),
        (lambda file: pq.read_table(file, use_threads=False).to_pylist(), parquet_of(range(20))),
    ],
    ids=["json", "pickle", "numpy", "zip", "tar", "parquet"],
)
def test_a_read_that_hands_the_file_to_a_library(tmp_path, read, data, codec):
    path = put(tmp_path / f"a.{codec or 'bin'}", CODECS[codec](data) if codec else data)
    assert len(check_shards(path, read=read)) > 10


@pytest.mark.parametrize("codec", ["", "gz"])
def test_a_read_that_seeks_at_random_fetches_a_shard_only_a_few_times(tmp_path, codec):
    data = CODECS[codec](zipped(400)) if codec else zipped(400)
    given = stream(put(tmp_path / f"a.{codec or 'bin'}", data), read=unzipped)
    assert len(in_order(given, reads=(reads := LocalReads()))) == 400
    assert reads.bytes < (7 if codec else 1.5) * len(data) and reads.most_open < 25  # of 115


def forgiving(file):
    with contextlib.suppress(Exception):
        yield from file


@pytest.mark.parametrize("read", [forgiving, lambda file: [file.readline()]])
def test_bad_compression_shows_though_read_catches_it_or_stops_early(tmp_path, read):
    path = put(tmp_path / "a.gz", CODECS["gz"](lines_of(range(300), 100))[:-20])
    with pytest.raises(DecodeError, match=r"a\.gz.*truncated or corrupt"):
        in_order(stream(path, read=read))


@dataclasses.dataclass(slots=True)
class Holder:
    value: object


def test_a_records_weight_counts_what_its_objects_hold():
    image, loop = Image.new("RGB", (100, 100)), Holder(None)
    loop.value = loop
    for value in image, Holder(Holder(bytes(30_000))), {"a": {bytes(30_000)}}:
        assert 30_000 <= weight(value) < 30_200
    assert weight(loop) < 100
    assert weight(File("http://h/a?sig=1", lazy=True)) == weight(File("http://h/a?sig=123"))


# Any source


def filled(source):
    def read(file):
        with open(file.url, "rb") as opened:
            opened.seek(file.start)
            return opened.read(file.length)

    return [fill(item, [*map(read, files_in(item))]) for item in source]


def loose(folder):
    return asyncload.files(write_files(folder, 45) and folder)


def images(folder):
    for n in range(40):
        put(folder / "abc"[n % 3] / f"{n}.jpg", b"%d" % n)
    return asyncload.image_folder(folder)


def manifest(folder):
    rows = [f"{path},{n}" for n, path in enumerate(write_files(folder, 40))]
    return asyncload.manifest(put(folder / "m.csv", "\n".join(["path,n", *rows]).encode()), "path")


def lines(folder, **options):
    return records(write_shards(folder, "jsonl", [30, 0, 25], 90), shuffle_bytes="9kB", **options)


SOURCES = {
    "files": loose,
    "images": images,
    "manifest": manifest,
    "arrays": lambda at: asyncload.arrays(put(at / "a.npy", saved(np.arange(200).reshape(40, 5)))),
    "zip": lambda at: asyncload.archives(put(at / "a.zip", zipped(40))),
    "tars": lambda at: asyncload.archives(write_shards(at, "tar", [20, 15], 10)),
    "map": lambda at: loose(at).map(
        lambda file: {"twice": [file, file], "part": File(file.url, 2)}
    ),
    "items": lambda at: Source([(File(path), 1) for path in write_files(at, 40)]),
    "records": lines,
    "subset": lambda at: lines(at).subset([50, 3, 3, 40, 4, 41, 0]),
    "with files": lambda at: lines(at / "a")[5:] + loose(at / "b"),
    "one shard in two ways": lambda at: (
        lines(at, columns=["id"])[:3] + records(at, columns=["text"], shuffle_bytes="9kB")[:3]
    ),
}


@pytest.mark.parametrize("name", SOURCES)
def test_any_source(tmp_path, name):
    source = SOURCES[name](tmp_path)
    check(stream(source), filled(source))


def test_a_mix_of_records_fetches_each_block_once_in_a_row(tmp_path):
    parts = lines(tmp_path / "a", columns=["id"]), lines(tmp_path / "b", columns=["text"])
    given = stream(asyncload.mix(parts))
    expected = sorted(map(repr, [*parts[0], *parts[1]]))
    assert sorted(map(repr, lap(given, 3, 1)[0])) == expected
    alternating = (parts[0] + parts[1]).subset([n + k for n in range(55) for k in (0, 55)])
    assert len(in_order(stream(alternating), reads=(reads := LocalReads()))) == 110
    assert reads.bytes == sum(path.stat().st_size for path in tmp_path.glob("*/*"))


def test_large_files_are_not_all_asked_for_at_once(tmp_path):
    write_files(tmp_path, 40, size=5000)
    cut = chunks(stream(asyncload.files(tmp_path)), start=Place(0), reads=(reads := LocalReads()))
    assert len(records_in(cut)) == 40 and reads.most_open <= 3


def first_bytes(item):
    return item["file"].read(4), item["size"]


def with_sizes(files):
    return ({"file": file, "size": file.size} for file in files)


def test_a_lazy_file_is_opened_only_for_decode(make, tmp_path):
    given = stream(loose(tmp_path).lazy(), with_sizes)
    found = list(make(given, first_bytes, batch_size=None, num_workers=0))
    assert found == [[n.to_bytes(4, "little"), 64] for n in range(45)]
