import csv
import json

import pytest

from teamtape.evaluation.export import write_csv, write_jsonl

AT_RISK = ["=1+1", " @SUM(A1)", "-2+3", "\t=1", "007", "1/2", "1.10", "1E5", "MAR1", "1234567890123456", "TRUE", "'tis"]
SAFE = ["18", "-0.5", 'Café, "quoted";\r\n=second line', "May", "12 apples", ""]


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    path = tmp_path / "new" / "results.csv"
    records = [{"=text": text, "score": -1.5, "usage": {"calls": 1}} for text in AT_RISK + SAFE]
    assert write_csv(path, iter(records), ["=text", "score", "usage", "error"]) == len(records)

    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert header[0] == "'=text"
    assert rows == [[text, -1.5, '{"calls": 1}', ""] for text in [f"'{text}" for text in AT_RISK] + SAFE]


def test_json_lines_keep_each_value_on_its_line(tmp_path):
    records = [{"text": text, "right": True} for text in [*AT_RISK, *SAFE, "a\u2028b"]]
    write_jsonl(tmp_path / "results.jsonl", records)
    assert list(map(json.loads, (tmp_path / "results.jsonl").read_text("utf-8").splitlines())) == records


def test_a_failed_export_leaves_the_earlier_file(tmp_path):
    def failing():
        yield {"n": 2}
        raise OSError("the database went away")

    path = tmp_path / "results.jsonl"
    write_jsonl(path, [{"n": 1}])
    with pytest.raises(OSError, match="went away"):
        write_jsonl(path, failing())
    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"n": 1}\n']
