import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import os
import random
import re
import tarfile
import time
import tracemalloc
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import toys
from reading import rows_of, source_of

from s2strain import logs
from s2strain import textfiles as text
from s2strain.data import json_rows, tokenised, workbook
from s2strain.data.formats.text import TextFormat
from s2strain.data.row_format import TokenizerOptions
from s2strain.errors import InputError

PAIRS = [("NA", "null"), ("007", "1.50"), ('She said "no", twice; really', "Café – déjà vu"), ("two\nlines", "a\ttab")]
ROWS = [{"source": source, "target": target} for source, target in PAIRS]
NUMBERS = {"source_column": "0", "target_column": "1"}


def read(name, content, paired=None, split="validation", **keys):
    for path, data in ((name, content), ("targets.txt", paired)):
        if data is not None:
            Path(path).write_bytes(data.encode() if isinstance(data, str) else data)
    return rows_of(
        source_of(split, **{f"{split}_file": name, f"{split}_target_file": paired and "targets.txt"}, **keys)
    )


def table(delimiter=",", header=("source", "target"), above=(), **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, **{"lineterminator": "\n", **options}).writerows(
        [*above, header, *PAIRS[:2], [], ["", ""], *PAIRS[2:]]
    )
    return out.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


LAYOUTS = {
    "comma.csv": table(),
    "semicolon.csv": "sep=;\n" + table(";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "titled.csv": table(header=(" Source ", "TARGET"), above=[["Pairs, source and target", ""], []]),
    "spreadsheet.tsv": table("\t"),
    "lines.jsonl": json_lines(ROWS) + "\n",
    "lines.json": json_lines(ROWS),
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "headers.jsonl": json_lines({"Source ": source, "TARGET": target} for source, target in PAIRS),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it_gives_the_same_rows(name, encoding, newline):
    assert read(name, LAYOUTS[name].replace("\n", newline).encode(encoding)) == PAIRS


@pytest.mark.parametrize("chunk", range(3, 9))
def test_a_json_array_is_read_in_parts(chunk, monkeypatch):
    monkeypatch.setattr(json_rows, "_CHUNK", chunk)
    odd = '\\"[1 \\\\ud83d 🙂\\'
    content = json.dumps([*ROWS, {"source": odd, "target": -1.5e-07}])
    assert read("a.json", content + "\x1a") == [*PAIRS, (odd, "-1.5e-07")]


def test_json_objects_without_an_array_are_rows():
    assert read("a.json", "\n".join(json.dumps(row, indent=1) for row in ROWS)) == PAIRS


def test_a_long_cell_is_read_and_csvs_own_limit_stays():
    limit = csv.field_size_limit()
    write(a_csv=f"source,target\n{'x' * (limit + 1)},y\n")
    seen = [(len(example.source), csv.field_size_limit()) for example in source_of(validation_file="a.csv").read()]
    assert seen == [(limit + 1, limit)] and csv.field_size_limit() == limit


def test_utf8_is_told_from_western_text_that_resembles_it():
    # In Windows-1252, the last two characters are valid UTF-8.
    assert read("a.txt", "Das war „ein Spaß“\n".encode("cp1252"), split="test") == [("Das war „ein Spaß“",)]
    with pytest.raises(ValueError, match="line 1: the text after 'caf'"):
        read("a.txt", b"caf\xe9\n" * 9 + "café\n".encode(), split="test")


@pytest.mark.parametrize("encoding", ["nonsense", "hex"])
def test_an_encoding_that_is_none_is_named(encoding):
    with pytest.raises(InputError, match=f"no encoding '{encoding}'"):
        read("a.csv", table(), encoding=encoding)


def test_other_layouts():
    pq.write_table(pa.Table.from_pylist(ROWS), "a.parquet")
    assert read("a.parquet", None) == PAIRS
    nested = json_lines({"translation": {"en": source, "ro": target}} for source, target in PAIRS)
    assert read("a.jsonl", nested, source_lang="en_XX", target_lang="ro") == PAIRS
    assert read("a.csv", table(header=("text", "summary")), source_column="text", target_column="summary") == PAIRS
    assert read("a.jsonl", '{"source": 1.50, "target": ["a", "b"]}') == [("1.50", "a", "b")]
    assert read("a.csv", "source\nx\n", split="test") == read("a.txt", "x\n", split="test") == [("x",)]
    assert read("a.csv", "source,target\nПривет,мир\n".encode("cp1251"), encoding="cp1251") == [("Привет", "мир")]


@pytest.mark.parametrize("group", [500, 20_000])
def test_a_parquet_file_is_not_held_whole(group):
    texts = [random.Random(row).randbytes(500).hex() for row in range(20_000)]
    pq.write_table(pa.table({"source": texts, "target": [""] * len(texts)}), "a.parquet", row_group_size=group)
    before = pa.total_allocated_bytes()
    for example, expected in zip(source_of(validation_file="a.parquet").read(), texts, strict=True):
        assert example.source == expected
        assert pa.total_allocated_bytes() - before < Path("a.parquet").stat().st_size / 2


@pytest.mark.parametrize("where", [{"train_file": "data/train.parquet"}, {"dataset_name": "data"}])
def test_other_columns_are_not_loaded_but_errors_list_them(where):
    def pairs(**columns):
        return source_of("train", cache_dir="cache", **where, **columns).read()

    # Python has no date this late, so loading the column would fail.
    late = pa.array([2**62], pa.timestamp("us"))
    Path("data").mkdir()
    pq.write_table(pa.table({"text.en": ["a"], "Target": ["b"], "when": late}), "data/train.parquet")
    assert [example[:2] for example in pairs(source_column="text.en")] == [("a", ["b"])]
    pq.write_table(pa.table({"text": ["a"], "translation": ["b"]}), "data/train.parquet")
    with pytest.raises(ValueError, match=r"no column 'source' among \['text', 'translation'\]"):
        list(pairs())
    with pytest.raises(ValueError, match=r"no column 'target' among \['text', 'translation'\]"):
        list(pairs(source_column="text"))


def test_tokenised_rows_are_stored_in_order_in_few_blocks(monkeypatch):
    monkeypatch.setattr(tokenised, "_ROWS_AT_ONCE", 3)
    monkeypatch.setattr(tokenised, "_BYTES_IN_A_BLOCK", 5000)
    rows = [{"source": toys.text(row["input_ids"]), "target": toys.text(row["labels"])} for row in toys.rows(100)]
    Path("a.jsonl").write_text(json_lines(rows))
    source, tokenizer = source_of("train", train_file="a.jsonl"), toys.tokenizer()
    stored = tokenised.load_tokenised(
        source, TextFormat(tokenizer, TokenizerOptions("", 99, 99, None, True, False)), "cache"
    ).dataset
    assert list(stored) == [
        {
            "input_ids": tokenizer(row["source"]).input_ids,
            "labels": tokenizer(text_target=row["target"]).input_ids,
            "source": row["source"],
            "references": [row["target"]],
        }
        for row in rows
    ]
    *full, _ = stored.data.to_batches()
    assert len(full) > 1 and all(5000 < block.nbytes < 6500 for block in full)


def test_quotes_in_a_tsv_are_text_and_only_line_feeds_end_lines():
    rows = [('"Stray', "a"), ("b", "c"), ('end"', '"Whole"'), ("d", '5" disk')]
    assert read("a.tsv", "source\ttarget\n" + "".join("\t".join(row) + "\n" for row in rows)) == rows
    assert read("a.txt", "a\u2028b\x85c\x0cd\re\nf\n", "x\r\ny") == [("a\u2028b\x85c\x0cd\re", "x"), ("f", "y")]


@pytest.mark.parametrize(
    ("name", "content", "target", "message"),
    [
        ("a.jsonl", json_lines(ROWS) + '{"source": "x", \n', None, "a.jsonl, line 5: not JSON"),
        ("a.json", '[\n{"source": "a", "target": "b"},\n{"source" "c"}]', None, "a.json, after row 1: not JSON"),
        ("a.json", json.dumps(ROWS)[:-9], None, "a.json, after row 3: not JSON"),
        ("a.json", '[{"source": "a", "target": "b"}, {"source": "c"}]', None, "a.json, row 2: no column"),
        ("a.json", '[{"source": "\\ud83d is cut", "target": "b"}]', None, "half of a character"),
        ("a.json", '[{"source": "\\ude42", "target": "b"}]', None, "half of a character"),
        ("a.json", '[{"source": "é"}, '.encode() + b'"caf\xe9"]', None, "caf. is not in the encoding"),
        ("a.json", '{"a": [{"source": "", "target": ""}]} {}', None, "more rows follow"),
        (
            "a.jsonl",
            '{"source": "a", "targett": "b"}',
            None,
            "line 1: no column 'target'.*Did you mean target_column: targett",
        ),
        ("a.jsonl", '{"source": {"a": 1}, "target": "b"}', None, "holds a dict"),
        ("a.jsonl", '{"translation": {"en": "a", "de": "b"}}', None, "source_lang"),
        ("a.jsonl", '{"source": "\\ud83d", "target": "b"}', None, "line 1"),
        ("a.csv", "source,target\na,b\nc, with a comma,d\n", None, "a.csv, line 3: 3 cell"),
        ("a.csv", 'source,target\n"a,b\nc,d\n', None, "a.csv, line 2: cannot be read as CSV"),
        ("a.csv", "text;summary\na;b\n", None, r"no column 'source' among \['text', 'summary'\]"),
        ("a.tsv", "target\nOui, merci\n", None, r"line 1: no column 'source' among \['target'\]"),
        ("a.csv", "source,source,target\na,b,c\n", None, "could each be 'source'"),
        ("a.tsv", "a\tb\nc\td\n", None, "no header, give numbers: source_column: 0 and target_column: 1"),
        ("a.json", '{"a": [{"source": "", "target": ""}],\n"b": [{}]}', None, "after row 1: more rows follow"),
        ("a.json", '[{"source": "", "target": ""}]\n\n[]', None, "trailing garbage.*one array"),
        ("a.json", '[{"source": "", "target": ""},\n', None, "not JSON .*premature EOF"),
        ("a.json", '[\n{"source": 1 2}]', None, "a.json: not JSON"),
        ("a.json", "[" * 2000, None, "nested more than 500 deep"),
        ("a.jsonl.gz", gzip.compress(json_lines(ROWS).encode(), mtime=0)[:-12], None, "a.jsonl.gz is cut short"),
        ("a.jsonl.xz", json_lines(ROWS), None, "not what its name says"),
        ("a.jsonl", json_lines(ROWS), "a\nb\nc\nd\n", "holds JSON, which cannot be paired"),
        ("a.csv", "", None, "a.csv is empty"),
        ("a.csv", "source,target\nКак твои дела сегодня,Всё хорошо\n".encode("cp1251"), None, "Set `encoding`"),
        ("a.csv", "source,target\né,ü\n".encode() + b"caf\xe9,x\n", None, "a.csv, line 3: the text after 'caf'"),
        ("a.csv", b"PK\x03\x04", None, "workbook"),
        ("a.parquet", "nonsense", None, "not a whole Parquet file"),
        ("a.txt", "a\nb\nc\n", "x\ny\n", "a.txt has 3 lines, but targets.txt has only 2"),
        ("a.txt", "a\n", None, "train_target_file"),
    ],
)
def test_broken_files_name_their_place(name, content, target, message):
    with pytest.raises(InputError, match=message):
        read(name, content, target)


@pytest.mark.parametrize("shift", range(3))
@pytest.mark.parametrize(
    ("fault", "shown"),
    [("// of 2015", "// of 2015"), ('"n": 1 2,', "1 2"), (r'"a\"b" "c\\"', r'"a\"b" "c\\"')],
)
def test_broken_json_is_quoted_as_it_was_written(fault, shown, shift):
    """The parser cuts its excerpt by bytes, so also inside a character."""
    content = f'[{{"source": "{"語" * 30}",{" " * shift} {fault} "target": "{"語" * 30}"}}]'
    with pytest.raises(InputError, match="not JSON") as raised:
        read("a.json", content)
    assert shown in str(raised.value)
    assert "\\x" not in str(raised.value) and "\ufdd0" not in str(raised.value)


@pytest.mark.parametrize("layout", ['{"source": "%s", "target": ""}', '[{"source": "%s%s', "source,target\n%s,b"])
def test_a_row_past_the_size_limit_is_refused(layout):
    with pytest.raises(ValueError, match="5,000,000 characters"):
        read("a.csv" if layout[0] == "s" else "a.json", layout.replace("%s", "x" * (text.MAX_ROW_CHARACTERS + 1)))


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(("suffix", "packer"), [("gz", gzip), ("bz2", bz2), ("XZ", lzma)])
def test_a_compressed_file_gives_the_plain_files_rows(name, suffix, packer):
    assert read(f"{name}.{suffix}", packer.compress(LAYOUTS[name].encode("utf-16"))) == PAIRS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("shift", range(4))
def test_the_encoding_does_not_depend_on_where_a_block_ends(encoding, shift, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK", 64)
    rows = [("x" * (100 + shift), "y"), *[("é’ ab" if encoding == "cp1252" else "é🙂 ab", "ü")] * 20]
    assert read("a.csv", "".join(f"{a},{b}\n" for a, b in [("source", "target"), *rows]).encode(encoding)) == rows


def test_json_lines_named_json_may_have_long_rows_that_hold_arrays():
    rows = [{"source": "x" * 100_000, "target": "y", "spans": [{"at": 1}]}] * 2
    assert read("a.json", json_lines(rows)) == [("x" * 100_000, "y")] * 2


def test_a_tar_archive_is_not_taken_for_text():
    with tarfile.open("a.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    with pytest.raises(ValueError, match=r"a\.tar\.gz is a workbook or an archive"):
        read("a.tar.gz", None, split="test")


def test_numbers_in_a_json_array_stay_as_written():
    written = ["1.50", "1e5", "-0", "0.0000001", "NaN", "-Infinity", "9" * 5000]
    body = ",".join(f'{{"source": {number}, "target": true, "score": NaN}}' for number in written)
    assert read("a.json", f'{{"meta": {{"tags": [1]}}, "rows": [{body}]}}') == [(each, "true") for each in written]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.tsv"])
def test_a_text_file_is_not_held_whole(name):
    row = {"source": "x" * 20_000, "target": '"y"'}
    whole = {"a.json": json.dumps([row] * 1000), "a.jsonl": json_lines([row] * 1000)}
    Path(name).write_text(whole.get(name) or "source\ttarget\n" + ("\t".join(row.values()) + "\n") * 1000)
    tracemalloc.start()
    count = sum(example[:2] == (row["source"], ['"y"']) for example in source_of(validation_file=name).read())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1000 and peak < Path(name).stat().st_size * 0.7


def test_a_quote_that_may_join_lines_is_refused_until_a_key_says_which():
    content = 'source\ttarget\tnote\n"w3 w4\tw5\tx\nw6\tw7\tx\nw8"\tw9\nw10\tw11\tx\n'
    with pytest.raises(ValueError, match=r"a\.tsv, line 2: a quote may be text.*tsv_quoting"):
        read("a.tsv", content)
    assert read("a.tsv", None, tsv_quoting=False) == [('"w3 w4', "w5"), ("w6", "w7"), ('w8"', "w9"), ("w10", "w11")]
    assert read("a.tsv", None, tsv_quoting=True) == [("w3 w4\tw5\tx\nw6\tw7\tx\nw8", "w9"), ("w10", "w11")]


def test_a_tsv_with_escaped_quotes_is_read_as_an_export_and_says_so():
    Path("a.tsv").write_text('source\ttarget\na\tb\n"say ""no"""\tc\n')
    assert rows_of(source := source_of(validation_file="a.tsv")) == [("a", "b"), ('say "no"', "c")]
    assert "line 3" in source.remarks["quoting"] and "tsv_quoting" in source.remarks["quoting"]
    Path("a.tsv").write_text('source\ttarget\tnote\na\t"b\nc"\tx\n')
    assert rows_of(source := source_of(validation_file="a.tsv")) == [("a", "b\nc")]
    assert "line 2: a quote joins short lines" in source.remarks["quoting"]


def test_a_carriage_return_in_a_tsv_is_text_with_or_without_quoting():
    assert read("a.tsv", 'source\ttarget\n"a""b"\tc\rd\n') == [('a"b', "c\rd")]


def test_a_table_or_json_in_a_text_file_is_not_taken_for_sources():
    for content in ("source\ttarget\nw3\tw4\n", "Source,Target\nw3,w4\n", '{"source": "w3", "target": "w4"}\n'):
        assert read("dev.txt", content, split="test") == [("w3", "w4")]
        assert read("dev.txt", None, split="test", plain_text=True) == [(line,) for line in content.splitlines()]
    for content in ("text\tsummary\nw3\tw4\n", "A title\nsource\ttarget\nw3\tw4\n"):
        with pytest.raises(ValueError, match=r"dev\.txt, line .*plain_text"):
            read("dev.txt", content, split="test")
    lines = ["Source, however, is a word", "with\ta tab", "{not json"]
    assert read("dev.txt", "\n".join(lines), split="test") == [(line,) for line in lines]


def test_columns_by_number():
    for name, mark in (("a.tsv", "\t"), ("deu.txt", "\t"), ("a.csv", ","), ("a.csv", ";")):
        assert read(name, table(mark).partition("\n")[2], **NUMBERS) == PAIRS
    assert read("a.tsv", "7\ta\tb\n0\t1\t2\n", source_column="2", target_column=["1", "0"]) == [
        ("b", "a", "7"),
        ("2", "1", "0"),
    ]
    assert read("a.txt", "one\ntwo\n", split="test", **NUMBERS) == [("one",), ("two",)]
    for header in ("0,1", "source,target"):
        assert read("a.csv", f"{header}\na,b\n", **NUMBERS) == [("a", "b")]
        assert read("a.csv", None, has_header=False, **NUMBERS) == [tuple(header.split(",")), ("a", "b")]
    assert read("a.csv", "en,de\na,b\n", has_header=True, **NUMBERS) == [("a", "b")]
    assert read("a.csv", "Title\n2023,2024\na,b\n", source_column="2024", target_column="2023") == [("b", "a")]
    assert read("a.csv", "a,b;c\n", delimiter=";", **NUMBERS) == [("a,b", "c")]
    for name, content, message in (
        ("a.csv", "a,b;c\n", "Say which with `delimiter`"),
        ("a.tsv", "a\tb\nc\td\te\n", "line 2: 3 cell.s., but the first row has 2"),
        ("a.tsv", "a\n", "line 1: there is no column 1"),
    ):
        with pytest.raises(ValueError, match=message):
            read(name, content, **NUMBERS)


def test_shards_are_read_in_sorted_order():
    for name, row in zip(("t-2.jsonl", "t-0.jsonl", "t[1].jsonl"), ROWS, strict=False):
        Path(name).write_text(json_lines([row]))
    assert read("t-*.jsonl", None) == rows_of(source_of(validation_file=["t-2.jsonl", "t-0.jsonl"])) == PAIRS[1::-1]
    assert read("t[1].jsonl", None) == [PAIRS[2]]
    before = source_of(validation_file="t-*.jsonl").identity
    Path("t-3.jsonl").write_text("{\n")
    assert source_of(validation_file="t-*.jsonl").identity != before
    with pytest.raises(ValueError, match=r"t-3\.jsonl, line 1"):
        read("t-*.jsonl", None)
    with pytest.raises(FileNotFoundError, match=r"no file u-\*"):
        read("u-*.jsonl", None)


def test_several_references():
    def paired(sources, targets):
        return rows_of(source_of(validation_file=sources, validation_target_file=targets))

    for name in ("a.en", "a.de", "a.fr", "b.en", "b.de", "b.fr"):
        Path(name).write_text(name + "\n")
    assert paired("a.en", ["a.fr", "a.de"]) == [("a.en", "a.fr", "a.de")]
    assert paired("*.en", ["*.fr", "*.de"]) == [("a.en", "a.fr", "a.de"), ("b.en", "b.fr", "b.de")]
    assert paired(["b.en", "a.en"], ["b.de", "a.fr"]) == [("a.en", "a.fr"), ("b.en", "b.de")]
    with pytest.raises(ValueError, match="names 2 files, but validation_target_file names 1"):
        paired("*.en", "a.de")
    Path("a.de").write_text("x\ny\n")
    with pytest.raises(ValueError, match=r"a\.de has 2 lines, but a\.en has only 1"):
        paired("a.en", ["a.fr", "a.de"])
    pq.write_table(pa.table({"source": ["s"], "r2": ["b"], "r1": ["a"]}), "a.parquet")
    for file in (
        ("a.csv", "source,r2,r1\ns,b,a"),
        ("a.jsonl", '{"source": "s", "r2": ["b"], "r1": "a"}'),
        ("a.parquet", None),
    ):
        assert read(*file, target_column=["r1", "r2"]) == [("s", "a", "b")]
        assert read(*file, split="train", target_column=["r1", "r22"]) == [("s", "a")]
        with pytest.raises(ValueError, match=r"no column 'r22'.*Did you mean target_column: r2"):
            read(*file, split="test", target_column=["r1", "r22"])


def load(split="test", **keys):
    how = TokenizerOptions("", 99, 99, None, True, split == "test")
    return tokenised.load_tokenised(source_of(split, **keys), TextFormat(toys.tokenizer(), how), "cache")


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_named_column_that_a_test_file_lacks_is_reported_at_every_run(name, said):
    Path("a.csv").write_text("source,summary1\nw5,w6\n")
    Path("a.jsonl").write_text('{"source": "w5", "summary1": "w6"}')
    pq.write_table(pa.table({"source": ["w5"], "summary1": ["w6"]}), "a.parquet")
    for _ in range(2):
        assert load(test_file=name, target_column="summary").dataset["source"] == ["w5"]
    load(test_file=name)
    assert len(said("no scores")) == len(said("Did you mean target_column: summary1?")) == 2


def test_the_share_of_unknown_tokens_is_told_and_a_high_one_is_a_warning(said):
    Path("a.tsv").write_text("source\ttarget\nw5 w6\tw7 kůň w8\nw5\tw7 w8 w9\n", encoding="utf-8")
    Path("b.tsv").write_text("source\ttarget\nw5\tkůň\n" + "w5\tw7\n" * 49, encoding="utf-8")
    load(test_file="a.tsv"), load(test_file="b.tsv")
    assert "unknown tokens: 0% of sources, 12.5% of targets" in said("a.tsv: 2 rows")[0]
    assert "1.0% of targets" in said("b.tsv: 50 rows")[0]
    (warning,) = said("unknown to the tokenizer")
    assert warning.startswith("a.tsv: 12.5% of the target") and "'w7 kůň w8' becomes 'w7 <unk> w8 </s>'" in warning


def test_the_checksum_depends_on_the_rows_alone():
    Path("a.csv").write_text(table())
    for number, row in enumerate(ROWS):
        Path(f"s{number}.jsonl.gz").write_bytes(gzip.compress(json_lines([row]).encode()))
    assert load(test_file="a.csv").checksum == load(test_file="s*.gz").checksum != load(test_file="s0*").checksum


def save_workbook(**sheets):
    """A cell is a value, or a value with its number format."""
    book = pytest.importorskip("openpyxl").Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for down, row in enumerate(rows, 1):
            for across, cell in enumerate(row, 1):
                value, form = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(down, across, value).number_format = form
    book.save("a.xlsx")
    return "a.xlsx"


def test_a_workbook_gives_the_text_that_its_cells_show():
    shown = {(7, "000"): "007", (1.5, "0.00"): "1.50", 12: "12", 0.1 + 0.2: "0.3", (0.125, "0%"): "13%", True: "TRUE"}
    shown |= {(-1234.5, "#,##0.00"): "-1,234.50", (datetime.date(2024, 2, 1), "yyyy-mm-dd"): "2024-02-01"}
    rows = [["Title"], [], ["Source", "target", "unused"], *PAIRS, *([cell, "x", "=1/0"] for cell in shown), ["alone"]]
    expected = [*PAIRS, *((each, "x") for each in shown.values()), ("alone", "")]
    assert read(save_workbook(notes=[["Read me"]], data=rows), None) == expected
    save_workbook(a=PAIRS, b=[["x", "y"]])
    assert read("a.xlsx", None, sheet="a", **NUMBERS) == PAIRS
    for keys, message in (({}, r"any of \['a', 'b'\]. Say which with `sheet`"), ({"sheet": "c"}, "no sheet 'c'")):
        with pytest.raises(ValueError, match=message):
            read("a.xlsx", None, **keys, **NUMBERS)


def test_a_formula_gives_its_stored_result():
    with zipfile.ZipFile(save_workbook(a=[["source", "target"], ["a", "b"], ["=1+1", "c"]])) as saved:
        parts = {name: saved.read(name) for name in saved.namelist()}
    with zipfile.ZipFile("a.xlsx", "w") as computed:
        for name, part in parts.items():
            computed.writestr(name, re.sub(rb"</f><v( ?/|></v)>", b"</f><v>2</v>", part))
    assert read("a.xlsx", None) == [("a", "b"), ("2", "c")]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("=1+1", "is a formula"),
        ("#NAME?", "holds the error"),
        ((datetime.date(2024, 1, 2), "d-mmm"), "holds 2024-01-02"),
    ],
)
def test_a_cell_whose_text_is_not_known_is_named(cell, message):
    with pytest.raises(ValueError, match=f"a.xlsx, sheet 'a', row 2: cell B2 {message}"):
        read(save_workbook(a=[["source", "target"], ["x", cell]]), None)


def test_a_workbook_that_is_too_large_or_broken_is_refused(monkeypatch):
    monkeypatch.setattr(workbook, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(ValueError, match="which is the limit"):
        read(save_workbook(a=PAIRS), None)
    with pytest.raises(ValueError, match=r"not a whole \.xlsx workbook"):
        read("a.xlsx", table())


def test_too_few_words_to_tell_the_code_page_are_shown_in_a_warning(said):
    Path("a.csv").write_bytes("source,target\nПривет,мир\n".encode("cp1251"))
    load(test_file="a.csv")
    assert said("is read as Windows-1252: 'Ïðèâåò,ìèð'. Set `encoding`")


def test_warnings_quote_no_row_while_the_console_is_uploaded(said, monkeypatch):
    Path("a.csv").write_bytes("source,target\nprivate café,private\n".encode("cp1252"))
    load(test_file="a.csv")
    assert len(said("private")) == 3
    monkeypatch.setattr(logs, "console_is_uploaded", lambda: True)
    load(test_file="a.csv")
    assert len(said("private")) == len(said("not shown")) == 3


def write(**files):
    for name, content in files.items():
        Path(name.replace("_", ".")).write_text(content)


def warnings_of(split="validation", **keys):
    rows_of(source := source_of(split, **keys))
    return " ".join(source.remarks.values())


def test_patterns_pair_files_by_what_their_wildcards_match():
    write(news_en="a\n", news_extra_en="b\n", news_fr="A\n", news_extra_fr="B\n")
    keys = {"validation_file": "*.en", "validation_target_file": "*.fr"}
    assert rows_of(source_of(**keys)) == [("a", "A"), ("b", "B")]
    with pytest.raises(ValueError, match=r"news\.extra\.en would be paired with news\.fr"):
        source_of(**{**keys, "validation_target_file": ["news.extra.fr", "news.fr"]})
    Path("news.extra.fr").rename("other.fr")
    with pytest.raises(ValueError, match=r"news\.extra\.en would be paired with other\.fr"):
        source_of(**keys)


def test_other_content_with_the_same_size_and_mtime_is_another_source():
    def identity(target):
        write(a_csv=f"source,target\nx,{target}\n")
        os.utime("a.csv", (1, 1))
        return repr(source_of(validation_file="a.csv").identity)

    first = identity("y")
    # File systems keep times in steps of a few milliseconds.
    time.sleep(0.02)
    assert identity("z") != first


@pytest.mark.parametrize(("name", "text"), [("t.jsonl", '{"target": "y"}\n'), ("t.csv", "target\n")])
def test_a_table_or_json_is_no_file_of_targets(name, text):
    write(s_txt="x\n", t_txt=text, **{name: text})
    with pytest.raises(ValueError, match="not one target on each line"):
        rows_of(source_of(validation_file="s.txt", validation_target_file=name))
    assert rows_of(source_of(validation_file="s.txt", validation_target_file="t.txt")) == [("x", text.strip())]


def test_rows_that_are_dropped_or_repeated_are_reported():
    write(a_tsv="a\tb\nsource\ttarget\nc\td\n", p_1_tsv="en\tfr\na\tb\n", p_2_tsv="c\td\ne\tf\n")
    assert "1 full row(s) above it are not read" in warnings_of(validation_file="a.tsv")
    numbered = {"source_column": "0", "target_column": "1", "has_header": True}
    assert "p.2.tsv, line 1 is dropped as a header" in warnings_of(validation_file="p.*.tsv", **numbered)
    assert "names p.1.tsv more than once" in warnings_of(validation_file=["p.1.tsv", "p.*.tsv"], **numbered)
    write(t_csv="source,reference\na,b\n", j_txt='{"en": "a", "fr": "b"}\n')
    assert "there are no scores" in warnings_of("test", test_file="t.csv")
    assert "looks like JSON" in warnings_of("test", test_file="j.txt")


def test_each_split_has_its_own_sheet_and_hidden_ones_are_passed_over():
    book = pytest.importorskip("openpyxl").Workbook()
    for name in "Train", "dev", "test":
        sheet = book.create_sheet(name)
        sheet.append(["source", "target"])
        sheet.append([name, "y"])
    book.save("a.xlsx")
    for split, name in ("train", "Train"), ("validation", "dev"), ("test", "test"):
        assert rows_of(source_of(split, **{f"{split}_file": "a.xlsx"})) == [(name, "y")]
    assert "from sheet 'Train', not 'test'" in warnings_of("test", test_file="a.xlsx", sheet="Train")
    book["test"].sheet_state = book["Train"].sheet_state = "hidden"
    book.save("a.xlsx")
    assert rows_of(source_of("test", test_file="a.xlsx")) == [("dev", "y")]


def test_a_formula_that_was_never_calculated_is_not_read_as_zero():
    with pytest.importorskip("xlsxwriter").Workbook("a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["source", "target"])
        sheet.write_row(1, 0, ["x", "=> y"])
    with pytest.raises(ValueError, match="B2 is a formula with no stored result"):
        rows_of(source_of(validation_file="a.xlsx"))
