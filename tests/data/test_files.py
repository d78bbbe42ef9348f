import csv
import io
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import toys

from s2strain.data import json_rows, text, tokenised
from s2strain.data.columns import Columns
from s2strain.data.sources import DataSpec, find_source, read_file

PAIRS = [("NA", "null"), ("007", "1.50"), ('She said "no", twice; really', "Café – déjà vu"), ("two\nlines", "a\ttab")]
ROWS = [{"source": source, "target": target} for source, target in PAIRS]


def read(name, content, paired=None, encoding=None, **columns):
    for path, data in ((name, content), ("targets.txt", paired)):
        if data is not None:
            Path(path).write_bytes(data.encode() if isinstance(data, str) else data)
    pairs = read_file(name, paired and "targets.txt", encoding, Columns(**columns))
    return [(pair.source, *(pair.references or ())) for pair in pairs if pair is not None]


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


def test_a_json_array_is_read_in_parts(monkeypatch):
    monkeypatch.setattr(json_rows, "_CHUNK", 7)
    assert read("a.json", json.dumps(ROWS * 20)) == PAIRS * 20


def test_other_layouts():
    pq.write_table(pa.Table.from_pylist(ROWS), "a.parquet")
    assert read("a.parquet", None) == PAIRS
    nested = json_lines({"translation": {"en": source, "ro": target}} for source, target in PAIRS)
    assert read("a.jsonl", nested, source_lang="en_XX", target_lang="ro") == PAIRS
    assert read("a.csv", table(header=("text", "summary")), source="text", target="summary") == PAIRS
    assert read("a.jsonl", '{"source": 1.50, "target": ["a", "b"]}') == [("1.50", "a", "b")]
    assert (
        read("a.csv", "source\nx\n", target_required=False) == read("a.txt", "x\n", target_required=False) == [("x",)]
    )
    assert read("a.csv", "source,target\nПривет,мир\n".encode("cp1251"), encoding="cp1251") == [("Привет", "мир")]


@pytest.mark.parametrize("group", [500, 20_000])
def test_a_parquet_file_is_not_held_whole(group):
    texts = [random.Random(row).randbytes(500).hex() for row in range(20_000)]
    pq.write_table(pa.table({"source": texts, "target": [""] * len(texts)}), "a.parquet", row_group_size=group)
    before = pa.total_allocated_bytes()
    for pair, expected in zip(read_file("a.parquet", None, None, Columns()), texts, strict=True):
        assert pair.source == expected
        assert pa.total_allocated_bytes() - before < Path("a.parquet").stat().st_size / 2


@pytest.mark.parametrize("where", [{"train_file": "data/train.parquet"}, {"dataset_name": "data"}])
def test_other_columns_are_not_loaded_but_errors_list_them(where):
    def pairs(**columns):
        return find_source(DataSpec(cache_dir="cache", **where, **columns), "train").read()

    # Python has no date this late, so loading the column would fail.
    late = pa.array([2**62], pa.timestamp("us"))
    Path("data").mkdir()
    pq.write_table(pa.table({"text.en": ["a"], "Target": ["b"], "when": late}), "data/train.parquet")
    assert list(pairs(source_column="text.en")) == [("a", ["b"])]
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
    source, tokenizer = find_source(DataSpec(train_file="a.jsonl"), "train"), toys.tokenizer()
    stored = tokenised.load_tokenised(
        source, tokenizer, tokenised.Tokenising("", 99, 99, None, True, False), "cache"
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
        ("a.json", '[\n{"source": "a", "target": "b"},\n{"source" "c"}]', None, "a.json, line 3: not JSON"),
        ("a.json", json.dumps(ROWS)[:-9], None, "a.json, line 1: not JSON"),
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
        ("a.csv", "", None, "a.csv is empty"),
        ("a.csv", "source,target\nПривет,мир\n".encode("cp1251"), None, "Set `encoding`"),
        ("a.csv", "source,target\né,ü\n".encode() + b"caf\xe9,x\n", None, "a.csv, line 3: the text after 'caf'"),
        ("a.csv", b"PK\x03\x04", None, "workbook"),
        ("a.parquet", "nonsense", None, "not a whole Parquet file"),
        ("a.txt", "a\nb\nc\n", "x\ny\n", "a.txt has 3 lines, but targets.txt has only 2"),
        ("a.txt", "a\n", None, "train_target_file"),
    ],
)
def test_broken_files_name_their_place(name, content, target, message):
    with pytest.raises(ValueError, match=message):
        read(name, content, target)


@pytest.mark.parametrize("layout", ['{"source": "%s", "target": ""}', '[{"source": "%s%s', "source,target\n%s,b"])
def test_a_row_past_the_size_limit_is_refused(layout):
    with pytest.raises(ValueError, match="5,000,000 characters"):
        read("a.csv" if layout[0] == "s" else "a.json", layout.replace("%s", "x" * (text.MAX_ROW_CHARACTERS + 1)))
