"""Writing results to a file, one record at a time. A file that was there is replaced only by a whole new one."""

import csv
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from teamtape.schema.base import as_text
from teamtape.schema.errors import ConfigurationError
from teamtape.stores.archive import replacing
from teamtape.stores.evaluation_records import Item
from teamtape.tools import to_json

if TYPE_CHECKING:
    import pandas

Records = Iterable[Mapping[str, Any]]

_PLAIN_NUMBER = re.compile(r"0|-?[1-9]\d{0,10}|-?(0|[1-9]\d{0,5})\.\d{0,4}[1-9]", re.ASCII)
_FORMULA = re.compile(r"['\t\r\n]|\s*[=+\-@＝＋－＠]")
_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?"
)
_NUMBER_OR_DATE = re.compile(rf"(?=\D*\d)([\d\s.,:/%$€£()e+-]|[ap]m|{_MONTH})+|true|false", re.IGNORECASE)
_LONGEST_DATE = 64


def export(path: str | os.PathLike[str], items: Sequence[Item], scorers: Sequence[str]) -> int:
    records = (_record(item, scorers) for item in items)
    if (suffix := Path(path).suffix.lower()) == ".jsonl":
        return write_jsonl(path, records)
    if suffix == ".csv":
        return write_csv(path, map(_flat, records), list(_flat(_record(items[0], scorers))))
    raise ConfigurationError(f"{os.fspath(path)!r} must end in .jsonl or .csv, which chooses the format.")


def to_frame(items: Sequence[Item], scorers: Sequence[str]) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError:
        raise ConfigurationError("to_pandas needs an extra: pip install 'teamtape[data]'.") from None
    own = ({f"row:{name}": value for name, value in item.row.items()} | _flat(_record(item, scorers)) for item in items)
    frame = pandas.DataFrame(list(own), dtype=object).drop(columns="row")
    # Beside a missing value, a whole number would become a float, and a long one lose digits.
    exact = [name for name in frame if any(type(cell) is int and abs(cell) > 2**53 for cell in frame[name])]
    frame = frame.infer_objects().assign(**{str(name): frame[name] for name in exact})
    frame = frame.astype({f"score:{name}": float for name in scorers})
    return frame[sorted(frame, key=lambda name: str(name).startswith("row:"))]


def _record(item: Item, scorers: Sequence[str]) -> dict[str, Any]:
    scores = {name: 0.0 if item.cause else item.scores.get(name) for name in scorers}
    return item.model_dump(mode="json") | {"scores": scores}


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    metrics, spend = record["metrics"], ("model_calls", "total_tokens", "cost", "duration")
    return {
        **{name: record[name] for name in ("id", "repeat", "input", "target", "content")},
        **{f"score:{name}": value for name, value in record["scores"].items()},
        **{name: record[name] for name in ("status", "cause", "error")},
        "scorer_errors": record["scorer_errors"] or None,
        **{name: metrics[name] for name in spend},
        **{f"reused_{name}": metrics["reused"][name] for name in spend},
        **{name: record[name] for name in ("run_id", "session_id", "row", "outcome")},
        "turns": len(record["earlier_run_ids"]) + bool(record["run_id"]),
        "explanations": record["explanations"] or None,
    }


def write_jsonl(path: str | os.PathLike[str], records: Records) -> int:
    """Write one JSON object a line, with every value as it is. Returns how many."""
    count = 0
    with replacing(path, "utf-8") as file:
        for record in records:
            line = json.dumps(to_json(record, lenient=True), ensure_ascii=False)
            # Some readers take these for line ends.
            file.write(re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", line) + "\n")
            count += 1
    return count


def write_csv(path: str | os.PathLike[str], records: Records, columns: Sequence[str]) -> int:
    """Write a table for a spreadsheet, and return its number of rows. Nested values are written as JSON.

    Text that a spreadsheet would run as a formula, or change (007, 1/2, MAR1), gets a leading apostrophe. So does
    text that starts with one, so taking one off always gives the original. For programs, prefer JSON Lines.
    """
    count = 0
    # Without the byte order mark, Excel does not read UTF-8.
    with replacing(path, "utf-8-sig") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, columns))
        for record in records:
            writer.writerow(_cell(record.get(column)) for column in columns)
            count += 1
    return count


def _cell(value: Any) -> str | float:
    value = to_json(value, lenient=True)
    if value is None or isinstance(value, int | float):
        return "" if value is None else value
    text = as_text(value)
    is_converted = len(text) <= _LONGEST_DATE and _NUMBER_OR_DATE.fullmatch(text)
    return f"'{text}" if (is_converted or _FORMULA.match(text)) and not _PLAIN_NUMBER.fullmatch(text) else text
