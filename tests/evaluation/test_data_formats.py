"""Data sets in Parquet files, workbooks and data frames, and their missing values."""

import datetime
import re
import sys
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from support import run_script
from teamtape import Agent, ConfigurationError, evaluate
from teamtape.evaluation import contains
from teamtape.evaluation.datasets import read_rows
from teamtape.testing import ScriptedModel

DAY = datetime.date(2024, 2, 1)
ROWS = [
    {"User ID": 7, "input": "3", "target": 3, "weight": 0.5, "day": DAY, "easy": True},
    {"User ID": 8, "input": "Café?", "target": None, "weight": None, "day": None, "easy": False},
]
HEADER = ["input", "target"]


@pytest.fixture
def run(inline, db):
    echo = Agent(name="echo", model=ScriptedModel(lambda request: request.messages[-1].content), db=db)
    return lambda dataset, name="rows", **options: evaluate(echo, dataset, name=name, **options)


def workbook(folder, merged=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(path := folder / "rows.xlsx")
    return path


def edited(path, pattern, replacement):
    """As a program other than openpyxl would have written it."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    assert any(re.search(pattern, text) for text in parts.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, re.sub(pattern, replacement, text))
    return path


def parquet(folder, table):
    pq.write_table(table, path := folder / "rows.parquet")
    return path


TABLE = pa.Table.from_pylist(ROWS)
SOURCES = {
    "parquet": lambda folder: parquet(folder, TABLE),
    "parquet from pandas": lambda folder: parquet(folder, pa.table(pd.DataFrame(ROWS, index=["a", "b"]))),
    "xlsx": lambda folder: workbook(folder, Quiz=[list(ROWS[0]), *(list(row.values()) for row in ROWS)]),
    "pandas": lambda folder: pd.DataFrame(ROWS, index=[5, 2]),
    "nullable pandas": lambda folder: pd.DataFrame(ROWS).convert_dtypes(),
    "pandas on arrow": lambda folder: TABLE.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda folder: pl.DataFrame(ROWS),
    "lazy polars": lambda folder: pl.scan_parquet(parquet(folder, TABLE)),
    "table": lambda folder: TABLE,
    "batch": lambda folder: TABLE.to_batches()[0],
    "reader": lambda folder: TABLE.to_reader(1),
    "dataset": lambda folder: pyarrow.dataset.dataset(parquet(folder, TABLE).parent, exclude_invalid_files=True),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_items(run, tmp_path, source):
    (folder := tmp_path / "data").mkdir()
    result = run(SOURCES[source](folder), scorers=[contains()])
    assert [(item.id, item.row) for item in result.items] == [(item.id, item.row) for item in run(ROWS, "dicts").items]
    assert [item.target for item in result.items] == [3, None]
    assert (result.scores["contains"].mean, result.scores["contains"].errors) == (1, 1)


def test_nested_and_unusual_values_arrive_as_json(run, tmp_path):
    values = {"input": "q", "price": Decimal("1.50"), "raw": b"\xff\x00", "at": datetime.datetime(2024, 2, 1, 9, 30)}
    values["took"] = datetime.timedelta(hours=1)
    table = pa.Table.from_pylist([values | {"turns": [{"scores": [0.5, float("nan")]}]}])
    frame = pd.DataFrame([values | {"turns": np.array([{"scores": np.array([0.5, np.nan])}])}])
    stored = {"input": "q", "price": "1.50", "raw": "/wA=", "at": "2024-02-01T09:30:00", "took": "1:00:00"}
    for number, source in enumerate([parquet(tmp_path, table), frame, pl.from_arrow(table)]):
        assert run(source, f"rows-{number}").items[0].row == stored | {"turns": [{"scores": [0.5, None]}]}
    maps = pa.table({"state": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64()))})
    assert list(read_rows(maps)) == [{"state": {"a": 1}}]


@pytest.mark.parametrize("labels", [pd.Index(["a", "b"], name="id"), pd.RangeIndex(10, 30, 10, name="id")])
def test_a_named_index_is_a_column(tmp_path, labels):
    frame = pd.DataFrame({"input": ["x", "y"]}, index=labels)
    doubled = frame.reset_index().set_index("id", drop=False)
    for source in [frame, doubled, pa.table(frame), parquet(tmp_path, pa.table(frame))]:
        assert list(read_rows(source)) == [{"id": labels[0], "input": "x"}, {"id": labels[1], "input": "y"}]


def test_a_parquet_file_is_read_in_batches(tmp_path):
    path = parquet(tmp_path, pa.table({"input": [f"{number:01000}" for number in range(20_000)]}))
    before, rows = pa.total_allocated_bytes(), read_rows(path)
    assert int(next(rows)["input"]) == 0
    assert pa.total_allocated_bytes() - before < 10_000_000


MISSING = [None, float("nan"), np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT", "ns"), Decimal("NaN")]


def test_a_missing_target_reaches_scorers_as_none(run):
    def is_none(run, target, row):
        return target is None and row["target"] is None

    rows = [{"input": f"q{number}", "target": value} for number, value in enumerate(MISSING)]
    assert run(rows, scorers=[is_none]).scores["is_none"].mean == 1
    assert run(pd.DataFrame(rows), "frame", scorers=[is_none]).scores["is_none"].mean == 1
    assert run([{"input": "q", "target": "NaN"}], "text").items[0].target == "NaN"


def test_an_empty_or_error_target_in_a_text_file_is_missing(run, tmp_path):
    (path := tmp_path / "rows.csv").write_text("input,target,note\na,,\nb,#N/A,#REF!\nc,NA,null\n")
    cells = [(item.target, item.row["note"]) for item in run(path).items]
    assert cells == [(None, ""), (None, None), ("NA", "null")]


@pytest.mark.parametrize("value", MISSING, ids=repr)
def test_a_missing_input_is_refused_with_its_row(run, value):
    with pytest.raises(ConfigurationError, match="Row 2: the input is empty"):
        run([{"input": "q"}, {"input": value}])
    with pytest.raises(ConfigurationError, match="Row 1: the input is empty"):
        run([{"input": "q"}], input=lambda row: value)


def test_an_evaluation_that_stored_nan_as_text_goes_on(run):
    rows = [{"input": "a", "target": "a", "note": "NaN"}, {"input": "b", "target": "NaN", "note": "<NA>"}]
    stored = run(rows, budget={"max_model_calls": 1}, concurrency=1)
    rows[0]["note"], rows[1]["target"], rows[1]["note"] = float("nan"), float("nan"), pd.NA
    resumed = run(rows)
    assert (stored.complete, resumed.complete, resumed.total, resumed.metrics.model_calls) == (False, True, 2, 2)


def test_a_value_that_goes_missing_is_a_change(run):
    run([{"id": 1, "input": "a", "note": "b"}], id="id")
    with pytest.raises(ConfigurationError, match="another value for 'note'"):
        run([{"id": 1, "input": "a", "note": float("nan")}], id="id")


@pytest.mark.parametrize("columns", [["user_id"], ()], ids=["named", "unnamed"])
def test_a_sheet_is_laid_out_like_a_csv_file(tmp_path, columns):
    rows = [["Quiz"], [], [None, " User ID ", "input"], [None, 3.0, "a"], [None, " "], [None, "007"], []]
    path = edited(workbook(tmp_path, Empty=[], Quiz=rows), r'<dimension ref="[^"]*"', '<dimension ref="A1"')
    read = [
        (row.line, row["user_id"], row["input"]) for row in read_rows(edited(path, ">3<", ">3.0<"), columns=columns)
    ]
    assert repr(read) == repr([(4, 3, "a"), (6, "007", None)])


def test_cells_give_their_values(tmp_path):
    noon, midnight = datetime.datetime(2024, 2, 1, 12), datetime.datetime(2024, 2, 1)
    same = [DAY, noon, midnight, datetime.time(9, 30), True]
    path = workbook(tmp_path, Quiz=[["n", "value"], *enumerate([*same, "#N/A", "#DIV/0!", 0.25, "a_x000D_\nb"])])
    rows = read_rows(edited(path, r">0\.25<", ">0.30000000000000004<"))
    assert [row["value"] for row in rows] == [*same, None, None, 0.3, "a\r\nb"]


def test_a_row_of_errors_is_not_blank(run, tmp_path):
    with pytest.raises(ConfigurationError, match="sheet 'Quiz', row 3: the input is empty"):
        run(workbook(tmp_path, Quiz=[HEADER, ["a", "b"], ["#REF!", "#REF!"]]))


def test_a_merged_cell_counts_for_each_of_its_rows(tmp_path):
    rows = [["Quiz"], HEADER, ["a", "yes"], ["b"], [], ["c"], ["d", "no"]]
    path = workbook(tmp_path, merged=["A1:B1", "B3:B5", "A7:A8", "B7:B8"], Quiz=rows)
    assert [tuple(row.values()) for row in read_rows(path)] == [("a", "yes"), ("b", "yes"), ("c", None), ("d", "no")]


def test_a_formula_needs_its_result(tmp_path):
    path = workbook(tmp_path, Quiz=[HEADER, ["a", "=1-1"]])
    with pytest.raises(ConfigurationError, match="formula in B2 has not been calculated"):
        list(read_rows(path))
    with pytest.raises(ConfigurationError, match="formula in B2 has not been calculated"):
        list(read_rows(edited(path, r"<v ?/>|<v></v>", "<v>0</v>")))
    assert next(read_rows(edited(path, 'fullCalcOnLoad="1"', "")))["target"] == 0
    assert next(read_rows(edited(path, r"(><f>.*</f><v>)0", r' t="str"\1')))["target"] is None


def test_no_sheet_is_left_out_in_silence(tmp_path, caplog):
    path = workbook(tmp_path, Notes=[["By Ann"]], Train=[HEADER, ["a", 1]], Test=[["input"], ["b"]])
    assert list(read_rows(path, columns=HEADER)) == [{"input": "a", "target": 1}]
    assert "Not read: 'Notes', 'Test'" in caplog.text
    assert list(read_rows(f"{path}#Test", columns=["input"])) == [{"input": "b"}]
    for source, column, message in [
        (path, "input", r"several sheets hold rows. Choose one of 'Train', 'Test', as in 'rows.xlsx#Train'"),
        (path, "question", "no sheet has the columns 'question'"),
        (f"{path}#Dev", "input", "no sheet 'Dev'. The sheets are: 'Notes', 'Train', 'Test'"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            list(read_rows(source, columns=[column]))


def written(path, content):
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda folder: folder / "a.xlsx", r"Cannot read .*a\.xlsx: No such file"),
        (lambda folder: folder / "a.parquet", r"Cannot read .*a\.parquet: .*No such file"),
        (lambda folder: written(folder / "a.xlsx", b"input\na\n"), "not an xlsx workbook"),
        (lambda folder: written(folder / "a.parquet", b"input\na\nb\nc\n"), "Cannot read .*magic bytes"),
        (lambda folder: parquet(folder, TABLE).rename(folder / "a.csv"), r"End its name in \.parquet"),
        (lambda folder: parquet(folder, TABLE.drop("input")), "parquet, row 1: there is no column 'input'"),
        (lambda folder: workbook(folder, Quiz=[]), "has no rows"),
        (lambda folder: workbook(folder, Quiz=[["prompt"], ["a"]]), "row 1: there is no column 'input'"),
        (lambda folder: workbook(folder, Quiz=[["input"], ["a", "b"]]), "row 2: this row has 2 values"),
        (lambda folder: workbook(folder, Quiz=[["input", "input"]]), "two columns are called 'input'"),
        (lambda folder: pd.DataFrame([[1, 2]], columns=["input", "input"]), "two columns are called 'input'"),
        (lambda folder: pd.DataFrame({"input": [1]}).rename_axis("input"), "two columns are called 'input'"),
        (lambda folder: pa.table([[1], [2]], names=["input", "input"]), "two columns are called 'input'"),
        (lambda folder: pd.DataFrame({"input": []}), "has no rows"),
        (lambda folder: pl.LazyFrame(ROWS).select("absent"), "Cannot read the data set: .*absent"),
    ],
)
def test_faults_name_their_cause(tmp_path, source, message):
    with pytest.raises(ConfigurationError, match=message):
        list(read_rows(source(tmp_path), columns=["input"]))


@pytest.mark.parametrize(("name", "library"), [("a.xlsx", "openpyxl"), ("a.parquet", "pyarrow.parquet")])
def test_a_missing_library_names_the_extra(monkeypatch, name, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ConfigurationError, match=r"pip install 'teamtape\[data\]'"):
        next(read_rows(name))


ON_RAY = f"""
import datetime, pytest, ray, ray.data, teamtape
from teamtape import Agent, evaluate
from teamtape.testing import ScriptedModel

teamtape.connect()
rows, agent = {ROWS!r}, Agent(model=ScriptedModel(lambda request: "3"))
dataset = ray.data.from_items(rows).map(lambda row: row)
results = [evaluate(agent, source, name=name) for name, source in [("ray", dataset), ("dicts", rows)]]
from_ray, from_dicts = ({{item.id: (item.row, item.content) for item in result.items}} for result in results)
assert from_ray == from_dicts and results[0].complete
assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]

teamtape.disconnect()
with pytest.raises(teamtape.ConfigurationError, match="has stopped. Call teamtape.connect"):
    evaluate(agent, dataset, name="late")
print(ray.is_initialized())
"""


@pytest.mark.ray
@pytest.mark.slow
def test_ray_data_is_read_on_our_own_ray_and_never_starts_another(tmp_path):
    out, _ = run_script(tmp_path, ON_RAY, RAY_ENABLE_AUTO_CONNECT="0")
    assert out.split()[-1] == "False"
