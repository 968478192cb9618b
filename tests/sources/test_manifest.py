import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import re
import sys
import textwrap

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import asyncload
from asyncload import DecodeError, File, ReadError, manifest
from asyncload._sources.manifest import arrow, readers
from tests.records.shards import CODECS
from tests.sources.test_source import assert_paths_agree

CLEAN = 'path,label,seconds,caption\n007,0,1.5,"café, noir"\nb.jpg,12,2.25,x\n'
SEMICOLONS = "path;label;seconds;caption\n007;0;1,5;café, noir\nb.jpg;12;2,25;x\n"
PLAIN = [
    {"path": "007", "label": 0, "seconds": 1.5, "caption": "café, noir"},
    {"path": "b.jpg", "label": 12, "seconds": 2.25, "caption": "x"},
]
ROWS = [row | {"path": File("/r/" + row["path"])} for row in PLAIN]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in PLAIN)


def parquet(table):
    out = io.BytesIO()
    pq.write_table(table, out)
    return out.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manifests")

    def read(data, name="m.csv", **options):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return manifest(folder / name, **{"root": "/r"} | options)

    return read


SPELLINGS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "excel sep line": "sep=;\n" + SEMICOLONS,
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("2.25", '"2,25"'),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "rows of spaces": CLEAN.replace("\n", "\n  \n"),
    "title": "Path\nExported on 1 May, by hand\n\n" + CLEAN,
    "names": CLEAN.replace("path,label", " Path , LABEL"),
    "spaces": CLEAN.replace(",0,1.5,", " , 0, 1.5, "),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "comma after rows": CLEAN.replace("x\n", "x,\n"),
    "header again": CLEAN.replace("b.jpg", CLEAN.split("\n")[0] + "\nb.jpg"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "padded xz": lzma.compress(CLEAN[:30].encode()) + bytes(4) + lzma.compress(CLEAN[30:].encode()),
    "zstd": CODECS["zst"](CLEAN.encode()),
    "pzstd": b"P*M\x18\4\0\0\0size" + CODECS["zst"](JSON_LINES.encode()),
    "json lines": JSON_LINES,
    "json lines from windows": JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "json list": json.dumps(PLAIN, indent=1),
    "parquet": parquet(pa.Table.from_pylist(PLAIN)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_clean_rows(read, name):
    source = read(SPELLINGS[name])
    assert repr(list(source)) == repr(ROWS)
    assert_paths_agree(source)


@pytest.mark.parametrize("make", [list, pd.DataFrame, pa.Table.from_pylist])
def test_tables_in_memory(make):
    assert repr(list(manifest(make(PLAIN), root="/r"))) == repr(ROWS)


def test_a_frame_is_copied_and_its_index_ignored():
    frame = pd.DataFrame({"path": ["a", "b"], "n": [1, 2], "v": [[1], []]}, index=[9, 3])
    frame["kind"] = pd.Categorical(["x", None])
    source = manifest(frame, root="/r")
    frame.loc[9, "n"] = 5
    assert list(source) == [
        {"path": File("/r/a"), "n": 1, "v": [1], "kind": "x"},
        {"path": File("/r/b"), "n": 2, "v": [], "kind": None},
    ]


def test_what_works_without_pyarrow(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.setitem(sys.modules, "asyncload._sources.manifest.arrow", None)
    assert list(read(JSON_LINES)) == ROWS
    assert list(read("007\r\n\r\n b, c.jpg\n8\n", "m.txt").column("path")) == [
        "/r/007",
        "/r/b, c.jpg",
        "/r/8",
    ]
    with pytest.raises(ImportError, match="pip install pyarrow"):
        read(CLEAN)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("007|8", ["007", "8"]),
        ("0x10|8", ["0x10", "8"]),
        ("12e4567|8", ["12e4567", "8"]),
        (f"{2**64}|8", [str(2**64), "8"]),
        ("2024-01-02|", ["2024-01-02", ""]),
        ("NA|cat", ["NA", "cat"]),
        ("1,2,3|4", ["1,2,3", "4"]),
        ("1||NA", [1, None, None]),
        ("1|nan", [1, None]),
        ("+1|-2", [1, -2]),
        ("1|2.5e-3", [1.0, 0.0025]),
        ("1,234|0,5", [1.234, 0.5]),
        ("1.234,5|\u22122", [1234.5, -2.0]),
        ("1,234.5|2", [1234.5, 2.0]),
        ("1.234|2.500", [1.234, 2.5]),
        ("TRUE|false", [True, False]),
    ],
)
def test_types(read, cells, expected):
    source = read("path;v\n" + "".join(f"a;{cell}\n" for cell in cells.split("|")))
    assert repr([row["v"] for row in source]) == repr(expected)


def test_one_word_among_numbers_is_reported(read, caplog):
    assert read("path,v\n" + "a,1\n" * 2000 + "a,l\n")[0]["v"] == "1"
    assert "line 2002" in caplog.text


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("", "it is empty"),
        ("path,label\n", "no rows"),
        ("file,label\na,1\n", "'file,label'.*file_columns="),
        ("file\na.jpg\n", "file_columns="),
        ("a.jpg 1\nb.jpg 2\n", "add a header"),
        ("title\n\npath,n\na,1\n\nb,2,3\n", "line 6 has 3 cell"),
        ("path,n\na,1\nb\n", "line 3 has 1 cell"),
        ('path,n\na,"x\ny"\n\n,2\n', "line 5, column 'path' has no path"),
        ('path,n\na,"x\nb,y\nc,"z\n', "line 2 has a quotation mark"),
        ('path,n\na,1\nb,"1,234"\n', "line 3, column 'n': '1,234'"),
        ("path;n\na;7\nb;1.200\n", "line 3, column 'n': '1.200'"),
        ("path;n;s\nb;1.200;0,5\n", "line 2, column 'n': '1.200'"),
        ("path,n\na.jpg,1\nTotal,1\n", "line 3 is a total"),
        ("path,n,n\na,1,2\n", "two columns"),
        ("path\né\n".encode() + b"\xe9\n", "line 3 is not UTF-8.*encoding="),
        (CLEAN.encode("utf-16")[:-1], "cut short"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut short"),
        (SPELLINGS["xz"] + b"?" + SPELLINGS["xz"][1:], "damaged"),
        (SPELLINGS["zstd"][:-3], "cut short"),
        ("path;n\na;1 234\nb;56\n", "line 2, column 'n': '1 234' may be one number or a list"),
        (SPELLINGS["parquet"][:-9], "cut short"),
        (b"PK\x03\x04", "Excel"),
        (b"\x89PNG\n\0\0\0", "not text"),
        (JSON_LINES + '\n{"path": ', "line 4 is not valid JSON"),
        (JSON_LINES + '\n{"label": 1}', "line 4, column 'path' has no path"),
        ('{"file": "a"}', r"\['file'\]"),
    ],
)
def test_a_fault_is_named_with_its_line(read, data, words):
    with pytest.raises(DecodeError, match=r"m\.csv: .*" + words):
        read(data)


def test_a_file_of_many_blocks(read, monkeypatch):
    monkeypatch.setattr(arrow, "_BLOCK", 64)
    rows = [
        (f"{n}.jpg", n or None, f"t{n}", f"{n:02}" if n == 9 else str(n)) for n in range(99, -1, -1)
    ]
    lines = "".join(f"{path},{n or ''},{note},{code}\n" for path, n, note, code in rows)
    found = [tuple(row.values()) for row in read("path,n,note,code\n" + lines)]
    assert found == [(File(f"/r/{path}"), *rest) for path, *rest in rows]


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ("7,x", (7, "x")),
        ("7.5,x", (7.5, "x")),
        (",x", (None, "x")),
        ('7,"' + "a,1,b\n" * 30 + '."', None),
    ],
)
def test_what_a_late_block_holds_counts(read, monkeypatch, last, expected):
    monkeypatch.setattr(arrow, "_BLOCK", 64)
    source = read("path,n,note\n" + "a,1,b\n" * 50 + ",,\n" * 50 + f"z,{last}\n")
    assert len(source) == 51
    assert (source[-1]["n"], source[-1]["note"]) == (expected or (7, "a,1,b\n" * 30 + "."))
    assert type(source[0]["n"]) is (float if "7.5" in last else int)


def test_text_above_json_lines_is_not_taken_for_paths(read):
    with pytest.raises(DecodeError, match="line 1 is not valid JSON"):
        read("```jsonl\n" + JSON_LINES + "```\n", "m.jsonl")


def test_inflation_has_a_limit(read, monkeypatch):
    monkeypatch.setattr(readers, "_ALWAYS_ALLOWED", 1000)
    with pytest.raises(DecodeError, match="inflates to over"):
        read(gzip.compress(b"a" * 10**6))


def test_quotes_in_a_tsv_are_text(read):
    source = read('path\ttext\na\t"Hi, he said\nb\t5" nail\n', "m.tsv")
    assert list(source.column("text")) == ['"Hi, he said', '5" nail']


def test_names_answer_as_the_file_spells_them(read):
    source = read("Image,Mask Path,ClassID,x,X\na,b,1,2,3\n", file_columns=["Image", "mask path"])
    row = pickle.loads(pickle.dumps(source[0]))
    assert list(row) == ["Image", "mask path", "classid", "x", "X"]
    assert (row["ClassID"], row.get("ClassID"), row["X"], row.pop("ClassID")) == (1, 1, 3, 1)
    assert "ClassID" not in row
    assert_paths_agree(source)


def test_columns(read):
    source = read("path,n,gaps\na,1,\nb,2,5\n")
    assert source.column("N").dtype == np.int64
    assert (source[::-1] + source).column("n").tolist() == [2, 1, 1, 2]
    np.testing.assert_equal(source.column("gaps"), [np.nan, 5])
    with pytest.raises(ValueError, match=r"'nope'.*'gaps'"):
        source.column("nope")


def test_nested_values_and_lists_of_paths(read):
    rows = [
        {"path": ["a", "b"], "day": "2024-01-02", "box": {"at": [1.5], "ok": True}},
        {"path": [], "day": None, "box": None},
    ]
    expected = [row | {"path": [File(f"/r/{name}") for name in row["path"]]} for row in rows]
    for data in (
        "\n".join(map(json.dumps, rows)),
        json.dumps(rows),
        parquet(pa.Table.from_pylist(rows)),
    ):
        assert list(read(data)) == expected
        assert_paths_agree(read(data))


def test_json_values_that_arrow_cannot_hold(read):
    assert read(f'{{"path": 7, "id": {2**64 - 1}}}')[0] == {"path": File("/r/7"), "id": 2**64 - 1}
    assert list(read('{"path": "a", "v": 1}\n{"path": "b", "v": "x"}').column("v")) == [1, "x"]
    for nested in [2**64 - 1], {"id": 2**64 - 1}, [{"ids": [0.5, 2**53 + 1]}]:
        assert read(json.dumps({"path": "a", "v": nested}))[0]["v"] == nested


@pytest.mark.parametrize(
    ("root", "paths", "expected"),
    [
        ("/r/", ["./a", "/b", "s3://x/c", "d:e"], ["/r/a", "/b", "s3://x/c", "/r/d:e"]),
        ("s3://b/m", ["../a", "./b #1"], ["s3://b/a", "s3://b/m/b #1"]),
        ("https://h/m?sig=1", ["a #?%.jpg"], ["https://h/m/a%20%23%3F%25.jpg?sig=1"]),
    ],
)
def test_paths_resolve_against_the_root(read, root, paths, expected):
    for source in read("\n".join(["path", *paths]), root=root), manifest(paths, root=root):
        assert list(source.column("path")) == expected


def test_paths_resolve_against_the_manifests_folder(s3):
    url = s3.put("set/m.csv.gz", SPELLINGS["gzip"])
    assert manifest(url, storage_options=s3.storage_options)[0]["path"].url == "s3://data/set/007"
    assert manifest(f"{s3.url}/data/set/m.csv.gz?a=b/c")[0]["path"].url == f"{s3.url}/data/set/007"
    with pytest.raises(ReadError, match="nope"):
        manifest("s3://data/nope.csv", storage_options=s3.storage_options)


@given(
    st.lists(
        st.tuples(
            st.text('ab,;"\t\n é', max_size=6).map(lambda inner: f"<{inner}>"),
            st.integers(-(2**63), 2**63 - 1),
            st.floats(allow_nan=False),
        ),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_comes_back(read, rows, delimiter, quoting):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, quoting=quoting)
    writer.writerows([("path", "whole", "real", "text"), *((*row, row[0]) for row in rows)])
    found = [tuple(row.values()) for row in read(out.getvalue())]
    assert found == [(File("/r/" + row[0]), *row[1:], row[0]) for row in rows]


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("café", "cp1252"), ("кошка", "cp1251"), ("小狗", "gb18030"), ("cat", "utf-16-be")],
)
def test_an_encoding_is_never_guessed(read, caplog, word, encoding):
    data = f"path,label\na.jpg,{word}\n".encode(encoding)
    assert read(data, encoding=encoding)[0]["label"] == word and not caplog.text
    with pytest.raises(DecodeError, match=r"m\.csv: line \d .*encoding="):
        read(data)
    with pytest.raises(DecodeError, match="in utf-8"):
        read(data, encoding="utf-8")


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize("last", ["Last.", '"Quoted," he said.'])
def test_rows_between_two_stray_quotes_are_kept(read, delimiter, last):
    texts = ["Plain.", '"It began at noon.', "Second.", 'And so it ended."', last]
    rows = [
        ("path", "text", "votes"),
        *((f"{n}.mp3", cell, "2") for n, cell in enumerate(texts)),
    ]
    assert list(read("\n".join(map(delimiter.join, rows))).column("text")) == texts


def test_a_csv_cell_that_may_have_swallowed_rows_is_refused(read, caplog):
    assert len(read('path,text,n\na,"one\ntwo",1\n')) == 1
    assert read('path | text\na | "b"\n')[0]["text"] == "b"
    assert read('path,text\na.jpg,"one\ntwo, three"\n')[0]["text"] == "one\ntwo, three"
    assert not caplog.text
    for end in "", ".jpg":
        with pytest.raises(DecodeError, match="line 3 may be a row, or part of a quoted cell"):
            read(f'path,text,n\na{end},"It began,1\nb{end},x,2\nc{end},ended",3\n')


@pytest.mark.parametrize(
    ("cells", "expected", "warns"),
    [
        ("640 480|800 600", ["640 480", "800 600"], True),
        ("100,200,300|110,210,310", ["100,200,300", "110,210,310"], True),
        ("192.168.100.200", ["192.168.100.200"], True),
        ("1 234,5|2 000", [1234.5, 2000.0], False),
        ("640\xa0480", [640480], False),
        ("1,234,567|8", [1234567, 8], False),
    ],
)
def test_listed_numbers_are_not_joined_in_silence(read, caplog, cells, expected, warns):
    source = read("path;v\n" + "".join(f"a;{cell}\n" for cell in cells.split("|")))
    assert repr([row["v"] for row in source]) == repr(expected)
    assert ("line 2" in caplog.text) == warns


@pytest.mark.parametrize(
    "values",
    [
        [[{"type": "image", "image": "a.jpg"}, {"type": "text", "text": "What is it?"}]],
        [{"a": 1}, {"b": 2}, {}, None],
        [{"in": {"a": 1}}, {"in": {"b": None}}],
    ],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_nested_json_objects_keep_their_own_keys(read, values, indent):
    lines = [json.dumps({"path": "a", "v": value}, indent=indent) for value in values]
    assert [row["v"] for row in read("\n".join(lines))] == values


@pytest.mark.parametrize(
    "line", ["v/{0}.mp4 300 7", "img/{0}.jpg seg/{0}.png", "a/{0}.JPEG owl", "id{0} /data/{0}.wav"]
)
def test_lines_with_more_than_a_path_ask_for_names(read, line):
    with pytest.raises(DecodeError, match="names="):
        read("".join(line.format(n) + "\n" for n in range(5)), "m.txt")


def test_paths_with_spaces(read, caplog):
    paths = ["Mr.Bean show/1.jpg", "Shot at 10.15.30 AM.png", "St. Louis/a b.jpg"]
    assert list(read("\n".join(paths), "m.txt").column("path")) == [f"/r/{p}" for p in paths]
    assert read("a.jpg copy\n", "m.txt", names=["path"])[0]["path"].url == "/r/a.jpg copy"
    assert not caplog.text
    with pytest.raises(DecodeError, match=r"names=\['path', 'label'\].*names=\['path'\]"):
        read("clips/a 7\nclips/b 8\n", "m.txt")


@pytest.mark.parametrize(
    ("data", "names", "expected"),
    [
        ("a.jpg 0\r\n\r\nb.jpg  12 \r\n", "path n", [("a.jpg", 0), ("b.jpg", 12)]),
        ("a.jpg,0\nb.jpg,12", "path n", [("a.jpg", 0), ("b.jpg", 12)]),
        ("a b.jpg\t1,5\n", "path n", [("a b.jpg", 1.5)]),
        ("a.jpg;1,5\n", "path n", [("a.jpg", 1.5)]),
        ("a.jpg 1,5\n", "path n", [("a.jpg", 1.5)]),
        ("a.jpg,x; y\n", "path Text", [("a.jpg", "x; y")]),
        (
            'a.wav|"Yes, he said\nb.wav|No',
            "path text",
            [("a.wav", '"Yes, he said'), ("b.wav", "No")],
        ),
        ("a.wav Hello, you\n", "path text", [("a.wav", "Hello, you")]),
        ("007 Hello, you\n", "path text", [("007", "Hello, you")]),
        ('my pic.jpg 3\n"b c" 4\nd.jpg 5', "path n", [("my pic.jpg", 3), ("b c", 4), ("d.jpg", 5)]),
        ("v.mp4 300 7\n", "path frames n", [("v.mp4", 300, 7)]),
        ("3 my pic.jpg\n", "n path", [(3, "my pic.jpg")]),
    ],
)
def test_names_for_a_list_with_no_header(read, data, names, expected):
    rows = [dict(zip(names.split(), row, strict=True)) for row in expected]
    source = read(data, "m.txt", names=names.split())
    assert repr(list(source)) == repr([row | {"path": File("/r/" + row["path"])} for row in rows])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("a.jpg 1\nb.jpg 2\nc.jpg\n", "line 3 has 1 cell"),
        ("a.jpg,1\nb.jpg,2,3\n", "line 2 has 3 cell.*names= has 2"),
        ("file,label\na.jpg,1\n", "line 1 has 'file'.*header"),
        (JSON_LINES, "Leave names= out"),
    ],
)
def test_names_that_do_not_fit(read, data, words):
    with pytest.raises(DecodeError, match=words):
        read(data, names=["path", "n"])


@pytest.mark.parametrize(
    "options",
    [{"names": ["a", "b"]}, {"names": ["path", "path"]}, {"encoding": "hex"}, {"encoding": 8}],
)
def test_bad_arguments_are_quoted_before_reading(options):
    with pytest.raises(ValueError, match=re.escape(repr(*options.values()))):
        manifest("absent.csv", **options)


def test_names_in_the_wrong_order_are_reported(read, caplog):
    read("owl|a.wav\n", names=["label", "path"])
    assert not caplog.text
    read("owl|a.wav\n", names=["path", "label"])
    assert "order of names=" in caplog.text


def test_a_point_that_may_separate_thousands_is_refused(read, caplog):
    read("path\tn\tm\na\t2\t1.200\nb\t1.25\t3.125\n")
    assert not caplog.text
    with pytest.raises(DecodeError, match=r"line 3, column 'n': '1\.200'.*thousands="):
        read("path\tn\na\t2\nb\t1.200\n")


def test_dotted_names_reach_nested_paths(read):
    def row(mark):
        turns = [{"image": mark("b.jpg")}, {"image": None}]
        return {"audio": {"path": mark("a.wav"), "rate": 8000}, "turns": turns}

    wanted = ["audio.path", "turns.image"]
    for data in json.dumps(row(str)), parquet(pa.Table.from_pylist([row(str)])):
        source = read(data, "m.jsonl", file_columns=wanted)
        assert list(source) == [row(lambda name: File(f"/r/{name}"))]
        assert_paths_agree(source)
        for typo in "audio.file", "turns.file":
            with pytest.raises(DecodeError, match="no path under 'file'"):
                read(data, "m.jsonl", file_columns=typo)
    assert read("a.b\nx\n", file_columns="a.b")[0] == {"a.b": File("/r/x")}


@pytest.mark.parametrize("column", ["path", "file_name", "images.file_name"])
@pytest.mark.parametrize("indent", [None, 2])
def test_the_error_for_coco_json_holds_code_that_reads_it(tmp_path, column, indent):
    images = [{"id": 1, "coco_url": "u", "file_name": "a.jpg"}]
    coco = {"info": {}, "licenses": [{"name": "x"}], "images": images, "annotations": []}
    (path := tmp_path / "coco.json").write_text(json.dumps(coco, indent=indent))
    with pytest.raises(DecodeError) as caught:
        manifest(path, column)
    scope = {"json": json, "asyncload": asyncload, "path": path, "folder_of_the_files": "/r"}
    scope["open"] = lambda path: io.StringIO(path.read_text())
    exec(textwrap.dedent(str(caught.value).partition("\n")[2]), scope)
    assert list(scope["source"]) == [images[0] | {"file_name": File("/r/a.jpg")}]


def test_a_pattern_joins_files_with_one_type_for_each_column(s3, caplog):
    s3.put("a/m.csv", b"path,id,n\nx,8,1\n")
    s3.put("b/m.csv", b"n,id,path\n2.5,007,x\n")
    s3.put("c/m.csv", b"path,id,n\n")
    s3.put("d/m.csv", b"")
    rows = [
        {"path": File("s3://data/a/x"), "id": "8", "n": 1.0},
        {"path": File("s3://data/b/x"), "id": "007", "n": 2.5},
    ]
    for pattern in "s3://data/*/m.csv", "s3://data/{a,b}/m.csv":
        source = manifest(pattern, storage_options=s3.storage_options)
        assert repr(list(source)) == repr(rows)
        assert_paths_agree(source)
    assert not caplog.text
    s3.put("e/m.csv", b"path,id\nx,9\n")
    assert manifest("s3://data/*/m.csv", storage_options=s3.storage_options)[2]["n"] is None
    assert "lack ['n']" in caplog.text
    s3.put("f/m.csv", b"path,id\nx\n")
    with pytest.raises(DecodeError, match=r"f/m\.csv: line 2"):
        manifest("s3://data/*/m.csv", storage_options=s3.storage_options)


def test_a_name_that_looks_like_a_pattern_is_that_file(read):
    read("path\nother\n", "m1.csv")
    assert list(read(CLEAN, "m[1].csv")) == ROWS


def test_a_list_of_shards_is_refused(caplog):
    assert len(manifest(["a.jpg", "b.csv"])) == 2 and not caplog.text
    assert manifest([{"path": "/1.parquet"}])[0] == {"path": File("/1.parquet")}
    with pytest.raises(ValueError, match=r"train-\*\.parquet.*sum\(.*pass dicts"):
        manifest(["/0.parquet", "/1.parquet"])
