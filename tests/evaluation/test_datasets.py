import dataclasses
import gzip
import itertools
import json
import tracemalloc

import pytest

from teamtape.evaluation.datasets import read_rows, text_files
from teamtape.evaluation.datasets.rows import DatasetError

COLUMNS = ["question", "answer"]
PAIRS = [("Café, or thé?", "007"), ('Say "hi";\nthen stop', "1,5")]
OBJECTS = [dict(zip(COLUMNS, pair, strict=True)) for pair in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def table(delimiter=",", header=COLUMNS):
    rows = [['"' + cell.replace('"', '""') + '"' for cell in pair] for pair in PAIRS]
    return "".join(delimiter.join(row) + "\n" for row in [header, *rows])


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_rows(path, **options))

    return read


SAVED = {
    "plain.csv": table(),
    "bom-crlf.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "cr.csv": table().replace("\n", "\r"),
    "unicode.txt": table("\t").encode("utf-16"),
    "unmarked.tsv": table("\t").encode("utf-16-be"),
    "unmarked-32.csv": table().encode("utf-32-le"),
    "packed-16.csv.gz": gzip.compress(table().encode("utf-16"), mtime=0),
    "semicolons.CSV": table(";"),
    "hint.csv": "sep=|\n" + table("|"),
    "spaced.csv": table(", "),
    "title.csv": "Quiz;\n;\n\n" + table(";") + ";\n\n",
    "capitals.csv": table(header=[" Question", "ANSWER "]),
    "index.csv": table().replace("question", ",question").replace('\n"', '\n0,"'),
    "packed.csv.gz": gzip.compress(table().encode(), mtime=0),
    "fenced.csv": f"```csv\n{table()}```\n",
    "fenced.jsonl": f"```json\n{JSONL}```",
    "plain.jsonl": JSONL,
    "loose.jsonl": "\ufeff// exported\r\n\r\n" + JSONL.replace("\n", ",\r\n\r\n"),
    "lines.json": JSONL.encode("utf-16"),
    "array.jsonl": json.dumps(OBJECTS),
    "indented.json": json.dumps(OBJECTS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "no-suffix": "\n" + JSONL,
}


@pytest.mark.parametrize("columns", [COLUMNS, ()], ids=["named", "unnamed"])
@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(read, name, columns):
    assert [(row["question"], row["answer"]) for row in read(name, SAVED[name], columns=columns)] == PAIRS


def test_rows_know_the_line_they_start_on(read):
    assert [row.line for row in read("a.csv", 'Quiz, May\n\nq,a\n"x\ny",1\n\nz,2\nq,a\n', columns=["q"])] == [4, 7]
    assert [row.line for row in read("a.json", json.dumps(OBJECTS, indent=1))] == [2, 6]


def test_quotes_in_a_tsv_file_may_be_plain_text(read):
    rows = read("a.tsv", 'q\ta\n"Hi" means?\thello\n"open\tquote\n')
    assert [row["q"] for row in rows] == ['"Hi" means?', '"open']


@pytest.mark.parametrize(
    ("content", "first_cells", "warning"),
    [
        ('q\ta\n"No, he said\t1\nplain\t2\n6 ft 1"\t3\n', ['"No, he said', "plain", '6 ft 1"'], "each line as a row"),
        ('q\ta\nx\t"1\ny\t2"\n', ["x", "y"], "each line as a row"),
        ('q\ta\tb\n"x\ty"\tz\n', ['"x'], None),
        ('q\ta\n"two\nlines"\t1\n"a\ttab"\t2\n"say ""hi"""\t3\n', ["two\nlines", "a\ttab", 'say "hi"'], None),
        ('q\ta\nx\t"def f():\n\treturn 1"\n', ["x"], "one value"),
        ('q\ta\n"x\t1\nshort\ny"\t3\n', ["x\t1\nshort\ny"], "one value"),
        ('q\n"x\ny"\n', ["x\ny"], "one value"),
    ],
)
def test_quotes_in_a_tsv_file_never_join_rows_in_silence(read, caplog, content, first_cells, warning):
    assert [row["q"] for row in read("a.tsv", content, columns=["q"])] == first_cells
    assert [warning in message and "line 2" in message for message in caplog.messages] == ([True] if warning else [])


def test_a_column_without_a_name_is_left_out_with_a_warning(read, caplog):
    assert read("a.csv", ",q,,a\n0,x,,1\n1,y,?,2\n2,z,?,3\n")[1] == {"q": "y", "a": "2"}
    assert ["line 3: column 3 has a value but no name" in message for message in caplog.messages] == [True]


def test_a_legacy_encoding_is_read_when_named(read):
    assert read("a.csv", table().encode("cp1252"), encoding="cp1252") == OBJECTS


def test_a_byte_order_mark_overrules_the_named_encoding(read):
    assert read("a.csv", table().encode("utf-8-sig"), encoding="cp1252") == OBJECTS
    with pytest.raises(DatasetError, match="no encoding called 'cp0'"):
        read("a.csv", table(), encoding="cp0")


def test_a_row_that_holds_a_list_is_not_taken_for_a_wrapper(read):
    row = {"question": "q", "turns": [{"question": "inner"}]}
    assert read("a.json", json.dumps(row), columns=["question"]) == [row]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", table().encode("cp1252"), "line 2: the text is not valid UTF-8.*encoding="),
        ("a.csv", "question,answer\nx,1\nx, y,2\n", "line 3: this row has 3 values"),
        ("a.csv", "question,answer\nx,1\nTotal\n", "line 3: there is no column 'answer'"),
        ("a.csv", 'question,answer\n"x,1\ny,2\n', "line 2: a quote"),
        ("a.csv", "question,answer,answer\n", "line 1: two columns"),
        ("a.csv", "question,Answer,ANSWER\nx,1,2\n", "could mean 'Answer' or 'ANSWER'"),
        ("a.csv", "prompt;answer\nx;1\n", "line 1: there is no column 'question'. The columns are: 'prompt', 'answer'"),
        ("a.csv", "question,answer\n", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.csv.gz", gzip.compress(table().encode(), mtime=0)[:-9], "read"),
        ("a.jsonl", JSONL + "{'question': 1}\n" + JSONL, "line 3: not valid JSON"),
        ("a.jsonl", JSONL + '{"question": "cut sh', "line 3: not valid JSON"),
        ("a.jsonl", JSONL + '"text"', "line 3: a row must be an object"),
        ("a.jsonl", '{"answer": 1, "answer": 2}', "line 1: this row has two values for 'answer'"),
        ("a.json", json.dumps(OBJECTS)[:-1], "never closed"),
        ("a.json", json.dumps({"train": OBJECTS, "test": OBJECTS}), "both 'train' and 'test'"),
        ("a.json", '{"a":' * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_faults_and_ambiguity_name_their_line(read, name, content, message):
    with pytest.raises(DatasetError, match=message):
        read(name, content, columns=COLUMNS)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DatasetError, match=r"Cannot read .*absent\.csv: No such file"):
        next(read_rows(tmp_path / "absent.csv"))


@pytest.mark.parametrize(("name", "template"), [("a.csv", "q\n%s\n"), ("a.jsonl", '\n{"q": "%s"}\n')])
def test_a_long_row_is_read_up_to_the_limit(read, monkeypatch, name, template):
    monkeypatch.setattr(text_files, "MAX_ROW_CHARS", 300_000)
    assert read(name, template % ("x" * 299_000)) == [{"q": "x" * 299_000}]
    with pytest.raises(DatasetError, match=r"line 2: .*limit of 300,000"):
        read(name, template % ("x" * 301_000))


def test_an_array_on_one_line_is_streamed(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"n": n, "text": "x" * 997} for n in range(5000)]))
    tracemalloc.start()
    try:
        assert all(row["n"] == n for row, n in zip(read_rows(path), range(5000), strict=True))
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()


def test_any_iterable_is_read_lazily():
    Item = dataclasses.make_dataclass("Item", ["User_ID"])
    rows = read_rows(itertools.chain([{"User ID": 1}, Item(2)], itertools.repeat("text")), columns=["user_id"])
    assert [next(rows)["user_id"], next(rows).get("user_id")] == [1, 2]
    with pytest.raises(DatasetError, match="Row 3 is a str"):
        next(rows)
