"""Text that a model or a user wrote, made safe to show in a terminal."""

import json
import math
import re
from collections.abc import Iterable, Sequence

from pydantic_core import to_jsonable_python

# Controls but for tab and line feed; marks that reorder or break a line; and lone surrogates, which cannot be encoded.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(value: object) -> str:
    """Text as it is and anything else as JSON, with each control character spelt out, as in `\\x1b`."""
    text = value if isinstance(value, str) else safe_json(value)
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


def one_line(value: object, most_chars: int | None = None) -> str:
    line = " ".join(safe(value).split())
    return line if most_chars is None or len(line) <= most_chars else f"{line[: most_chars - 1]}…"


def safe_json(value: object, indent: int | None = None, ascii_only: bool = False) -> str:
    """JSON that reads back exactly. `json.dumps` alone lets DEL and the C1 controls through."""
    plain = to_jsonable_python(value, fallback=str, inf_nan_mode="null")
    text = json.dumps(plain, ensure_ascii=ascii_only, indent=indent)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def columns(rows: Iterable[Sequence[str]]) -> list[str]:
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def mean_text(mean: float, stderr: float) -> str:
    return f"{mean:.3f}" + ("" if math.isnan(stderr) else f" ± {stderr:.3f}")


def counted(number: float, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
