"""Whatever the standard writers write comes back as it was, or is refused with its file named."""

import csv
import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import rows_of, source_of

PIECES = [*'"""\t\t\n\n,;|\\ {}[]', "a", "NA", "007", "1.50", "é", "Привет", "文字", "שלום", "🙂", "\u2028", "\x85"]
NUMBERS = {"source_column": "0", "target_column": "1"}


def pairs_of(pieces):
    # A row with no text at all counts as empty.
    texts = st.lists(st.sampled_from(pieces), min_size=1, max_size=5).map("".join).filter(str.strip)
    return st.lists(st.tuples(texts, texts), min_size=1, max_size=4)


def read(name, **keys):
    source = source_of("train", train_file=name, **keys)
    return rows_of(source), source.remarks


def opened(name, encoding="utf-8"):
    return (gzip.open if name.endswith(".gz") else open)(name, "wt", encoding=encoding, newline="")


@settings(max_examples=250)
@given(
    pairs=pairs_of(PIECES),
    layout=st.sampled_from([("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t"), ("a.tsv.gz", "\t"), ("a.txt", "\t")]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    header=st.booleans(),
    note=st.booleans(),
)
def test_tables(pairs, layout, quoting, newline, encoding, header, note):
    (name, delimiter), keys = layout, {} if header else NUMBERS
    with opened(name, encoding) as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator=newline)
        writer.writerows([*row, *["note"] * note] for row in [("source", "target")] * header + pairs)
    assert read(name, tsv_quoting=True, delimiter=delimiter, **keys)[0] == pairs
    try:
        assert read(name, **keys)[0] == pairs
    except ValueError as error:
        assert f"{name}, line " in str(error) and ("tsv_quoting" in str(error) or "`delimiter`" in str(error))


@settings(max_examples=250)
@given(pairs=pairs_of([piece for piece in PIECES if piece not in "\t\n"]), header=st.booleans(), data=st.data())
def test_tsv_whose_quotes_are_text(pairs, header, data):
    notes = ["\tx" * (not header or data.draw(st.booleans())) for _ in pairs]
    with opened("a.tsv") as file:
        file.write("source\ttarget\tnote\n" * header)
        file.writelines(f"{source}\t{target}{note}\n" for (source, target), note in zip(pairs, notes, strict=True))
    keys = {} if header else NUMBERS
    assert read("a.tsv", tsv_quoting=False, **keys)[0] == pairs
    try:
        found, remarks = read("a.tsv", **keys)
    except ValueError as error:
        assert "a.tsv, line " in str(error) and "tsv_quoting" in str(error)
    else:
        # The same bytes as a spreadsheet's export of other pairs, which is said.
        assert found == pairs or "tsv_quoting" in remarks["quoting"]


@given(
    pairs=pairs_of([*PIECES, "\r", "\0", "\x1a", "\ufeff"]), escaped=st.booleans(), indent=st.sampled_from([None, 1])
)
def test_json_and_parquet(pairs, escaped, indent):
    rows = [{"source": source, "target": target} for source, target in pairs]
    for name, whole in (("a.json", rows), ("b.json.gz", {"version": 1, "data": rows})):
        with opened(name) as file:
            json.dump(whole, file, ensure_ascii=escaped, indent=indent)
    for name in ("a.jsonl", "c.json"):
        with opened(name) as file:
            file.writelines(json.dumps(row, ensure_ascii=escaped) + "\n" for row in rows)
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    for name in ("a.json", "b.json.gz", "c.json", "a.jsonl", "a.parquet"):
        assert read(name)[0] == pairs


@given(pairs=pairs_of([piece for piece in PIECES if piece != "\n"]))
def test_paired_files(pairs):
    for name, texts in zip(("a.en", "a.de"), zip(*pairs, strict=True), strict=True):
        Path(name).write_text("".join(text + "\n" for text in texts), encoding="utf-8")
    assert read("a.en", train_target_file="a.de")[0] == pairs


@settings(max_examples=15)
@given(pairs=pairs_of(PIECES), header=st.booleans())
def test_workbooks(pairs, header):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [("source", "target")] * header + pairs:
        book.active.append(row)
    book.save("a.xlsx")
    assert read("a.xlsx", **{} if header else NUMBERS)[0] == pairs
