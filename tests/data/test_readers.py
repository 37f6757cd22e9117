import csv
import gzip
import io
import json
import os
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal._data.readers import json_rows
from shoal._data.readers.file_types import read_raw_rows
from shoal._data.readers.raw_row import MAX_ROW_SIZE
from shoal.errors import DataError

COLUMNS = ("question", "answer")
ROWS = [
    {"question": 'Say "café", twice; please', "answer": "café\ncafé 🙂"},
    {"question": "2+2", "answer": "4"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, delimiter=",") -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(rows=ROWS) -> bytes:
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers")

    def read(content: str | bytes, name: str = "data"):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_raw_rows(folder / name, COLUMNS))

    return read


TEXTS = {
    "jsonl": JSONL,
    "array": json.dumps(ROWS),
    "indented-array": json.dumps(ROWS, indent=2),
    "indented-objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "csv": table(),
    "tsv": table(delimiter="\t"),
    "semicolons": table(delimiter=";"),
    "excel-separator-line": "sep=;\n" + table(delimiter=";"),
    "title": "Exported on Monday,\n,\n" + table(),
    "markdown-fence": f"```csv\n{table()}```\n",
    "repeated-header": table(ROWS[:1]) + table(ROWS[1:]),
    "padded": 'question, answer\n"Say ""café"", twice; please", "café\ncafé 🙂"\n2+2, 4',
}
SAVINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be-unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "blank-lines": lambda text: f"\n \n{text}\n\n".encode(),
    "column-case": lambda text: text.replace("question", "Question ").replace("answer", "ANSWER").encode(),
}


@pytest.mark.parametrize("kind", TEXTS)
def test_every_way_of_saving_reads_like_the_clean_file(read, kind):
    for saving, save in SAVINGS.items():
        assert [raw.fields for raw in read(save(TEXTS[kind]))] == ROWS, saving


@pytest.mark.parametrize("content", [JSONL, table(), parquet(), gzip.compress(parquet())], ids=range(4))
@pytest.mark.parametrize("name", ["data.json", "data.csv", "data.parquet", "data.jsonl.gz"])
def test_content_outranks_the_suffix(read, content, name):
    assert [raw.fields for raw in read(content, name)] == ROWS


def test_a_fence_around_one_column_is_neither_its_header_nor_a_row(read):
    assert [raw.fields for raw in read('```csv\nquestion\n"Fix:\n```\nx\n```"\n```')] == [
        {"question": "Fix:\n```\nx\n```"}
    ]


def test_rows_know_where_they_start(read):
    def lines(content):
        return [raw.place.line for raw in read(content)]

    assert lines("\n" + JSONL.replace("\n", "\n\n")) == [2, 4]
    assert lines(json.dumps(ROWS, indent=1)) == [2, 6]
    assert lines("\n" + table()) == [3, 5]
    assert lines(parquet()) == [1, 2]


def test_rows_from_a_list_are_named_by_their_index(read):
    with pytest.raises(DataError, match="index 2: a row must be a JSON object"):
        read(JSONL + "3\n", "data.rows")


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(), values, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(json_values, max_size=4), st.integers(1, 40), st.booleans(), st.booleans())
def test_json_is_read_whole_wherever_chunks_end(read, values, chunk_size, as_array, escaped):
    rows = [{"answer": value} for value in values]
    lines = [json.dumps(row, ensure_ascii=escaped) for row in rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK_SIZE", chunk_size)
        raw_rows = read("[" + ",\n".join(lines) + "]" if as_array else "\n".join(lines))
    assert [(raw.place.line, raw.fields) for raw in raw_rows] == list(enumerate(rows, 1))


cells = st.text(st.sampled_from('ab ,;|\t"\n\\é'), max_size=8)
table_rows = st.lists(st.fixed_dictionaries({"question": cells.map("{}?".format), "answer": cells}))


@settings(derandomize=True, deadline=None, database=None)
@given(table_rows, st.sampled_from(",;\t|"))
def test_tables_read_back_what_the_csv_module_wrote(read, rows, delimiter):
    assert [raw.fields for raw in read(table(rows, delimiter))] == rows


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from([JSONL.encode(), table().encode("utf-16"), parquet(), gzip.compress(b"{}")]), st.data())
def test_damage_gives_rows_or_a_data_error(read, content, data):
    cut = data.draw(st.integers(0, len(content)))
    rest = data.draw(st.sampled_from([b"", content[cut + 1 :]]))
    try:
        read(content[:cut] + data.draw(st.binary(max_size=3)) + rest)
    except DataError as error:
        assert "data" in str(error)


BROKEN = {
    "cut-line": (JSONL + '{"question": "a", "ans\n' + JSONL, "line 3: the row is not valid JSON"),
    "open-object": (JSONL + '{"question": "a"\n' + JSONL, "line 3: the row is not valid JSON"),
    "not-an-object": (JSONL + '"hello"\n', "line 3: a row must be a JSON object"),
    "open-array": ('[\n{"a": 1},\n{"a": 2}', "line 3: the JSON array has no closing"),
    "deep": ('{"a": ' + "[" * 100_000, "line 1: the row is nested over the limit of 64"),
    "just-too-deep": ('{"a": ' + "[" * 65 + "]" * 65 + "}", "line 1: the row is nested over the limit of 64"),
    "latin-1-json": (JSONL.encode() + b'{"a": "caf\xe9"}', "line 3: .* Save the file as UTF-8"),
    "latin-1-csv": (table().encode() + b"caf\xe9,x\n", "line 5: .* Save the file as UTF-8"),
    "half-a-character": ((table() + "a\ud83d,b\n").encode("utf-16", "surrogatepass"), "is not valid text.* UTF-8"),
    "latin-1-header": (b"question,answer,caf\xe9\na,b,c\n", "line 1: .* Save the file as UTF-8"),
    "extra-cell": (table() + "a,b,c\n", "line 5: the row has 3 cells"),
    "after-a-fence": (f"```\n{table()}```\n\nHope this helps!\n", "line 8: text follows the Markdown fence"),
    "open-quote": (table() + 'a,"b\nc,d\n', "line 5: the row's quotes do not match"),
    "cut-gzip": (gzip.compress(JSONL.encode())[:-12], "incomplete gzip"),
    "cut-parquet": (parquet()[:-20], "incomplete Parquet"),
    "workbook": (b"PK\x03\x04rest", "Excel workbook"),
    "binary": (b"\x89\x01\x00\x00\x00\x02", "not a text file"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_broken_files_are_named_with_place_and_cause(read, case):
    content, message = BROKEN[case]
    with pytest.raises(DataError, match=f"broken.*{message}"):
        read(content, "broken")


def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in {"missing": "does not exist", ".": "is a folder", "pipe": "is a pipe"}.items():
        with pytest.raises(DataError, match=message):
            next(read_raw_rows(tmp_path / name))


def test_a_repeated_column_is_an_error_only_when_it_is_used(read):
    (raw,) = read("question,answer,id,ID\nq,a,1,2\n")
    assert raw.get("Answer") == "a"
    with pytest.raises(DataError, match="line 2: two columns are named 'id'"):
        raw.get("id")


@pytest.mark.parametrize("write", [json.dumps, table, parquet])
def test_the_row_size_limit(read, write):
    assert len(read(write([{"question": "q", "answer": "a" * (MAX_ROW_SIZE - 100)}]))) == 1
    with pytest.raises(DataError, match=r"(line|row) \d: the row is larger than the limit of 8 MiB"):
        read(write([ROWS[1], {"question": "q", "answer": "a" * (MAX_ROW_SIZE + 1)}]))


@pytest.mark.parametrize("opening", [b'{"question": "', b'question,answer\n"'])
def test_an_endless_row_is_refused_without_reading_it(read, opening):
    # The damaged end would give another error if the reader got that far.
    content = gzip.compress(opening) + gzip.compress(b"a" * 2**20) * 1000 + b"damage"
    with pytest.raises(DataError, match="larger than the limit"):
        read(content)


@pytest.mark.parametrize("write", [json.dumps, table, parquet])
def test_memory_does_not_grow_with_the_file(tmp_path, write):
    content = write([{"question": f"{index}", "answer": f"{index:4000}"} for index in range(4000)])
    (tmp_path / "data").write_bytes(content.encode() if isinstance(content, str) else content)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_raw_rows(tmp_path / "data")) == 4000
        assert tracemalloc.get_traced_memory()[1] < 3 * 2**20
    finally:
        tracemalloc.stop()
