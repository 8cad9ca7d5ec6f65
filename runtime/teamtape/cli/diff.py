"""`diff`: two runs side by side."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from rich.text import Text

from teamtape.cli.options import UsageError, Words, argument
from teamtape.cli.output import Output, short
from teamtape.cli.target import Target, find_run
from teamtape.schema.outputs import RunOutput, TeamRunOutput
from teamtape.team.printing import cost_text, status_text
from teamtape.terminal import one_line, safe

Change = Literal["same", "removed", "added"]

# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[^\W\u2e80-\u9fff]+|\s+|.")
# Matching takes quadratic time at worst.
_MOST_PIECES = 4000
_MARKS = {"same": ("{}", ""), "removed": ("[-{}-]", "red"), "added": ("{{+{}+}}", "green")}


@dataclass(frozen=True)
class Difference:
    old: RunOutput
    new: RunOutput

    def print(self, out: Output) -> None:
        answer = list(changes(_answer(self.old), _answer(self.new)))
        members = self._members()
        if out.as_json:
            pieces = [{"change": change, "text": text} for change, text in answer]
            return out.json({"old": self.old, "new": self.new, "members": members, "answer": pieces})
        columns = [_facts(self.old), _facts(self.new)]
        rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
        out.table(["", short(self.old.run_id), short(self.new.run_id)], rows)
        out.text("".join(f"\n{one_line(name)}: {fate}" for name, fate in members.items()) + "\n" * bool(members))
        if all(change == "same" for change, _ in answer):
            return out.text("The answers are the same." if answer else "Neither has an answer.")
        marked = [(_MARKS[change][0].format(safe(text)), _MARKS[change][1]) for change, text in answer]
        return out.styled(Text.assemble(*marked))

    def _members(self) -> dict[str, str]:
        old, new = _responses(self.old), _responses(self.new)
        return {name: _fate(old.get(name, []), new.get(name, [])) for name in old | new}


def _answer(run: RunOutput) -> str:
    content = "" if run.content is None else run.content
    return content if isinstance(content, str) else safe(content)


def _facts(run: RunOutput) -> dict[str, str | Text]:
    spent = run.metrics
    return {
        "status": status_text(run.status, run.stop_reason),
        "approved": {True: "yes", False: "no", None: "-"}[run.approved],
        "rounds": str(run.rounds),
        "model calls": f"{spent.model_calls:,}",
        "calls reused": f"{spent.reused.model_calls:,}",
        "tool calls": f"{spent.tool_calls:,}",
        "tokens": f"{spent.total_tokens:,}",
        "cost": "-" if spent.cost is None else cost_text(spent.cost),
        "seconds": f"{spent.duration:.1f}",
    }


def _responses(run: RunOutput) -> dict[str, list[RunOutput]]:
    by_member: dict[str, list[RunOutput]] = {}
    for each in run.member_responses if isinstance(run, TeamRunOutput) else ():
        by_member.setdefault(each.name, []).append(each)
    return by_member


def _fate(old: list[RunOutput], new: list[RunOutput]) -> str:
    if not (old and new):
        return f"only in the {'old' if old else 'new'} run"
    if [each.run_id for each in old] == [each.run_id for each in new]:
        return "reused"
    return "same output" if [each.content for each in old] == [each.content for each in new] else "other output"


def changes(old: str, new: str) -> Iterator[tuple[Change, str]]:
    """By word, or for long texts by line, or for very long ones as a whole."""
    ways = (_WORD.findall, lambda text: text.splitlines(keepends=True), lambda text: [text])
    before, after = next(sides for split in ways if max(map(len, sides := (split(old), split(new)))) <= _MOST_PIECES)
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if start < end:
            yield "same" if kind == "equal" else "removed", "".join(before[start:end])
        if new_start < new_end and kind != "equal":
            yield "added", "".join(after[new_start:new_end])


def diff(
    target: Target,
    out: Output,
    ids: Annotated[
        Words, argument("[OLD] NEW", "One run is compared with its source. By default that is the latest.")
    ] = None,
) -> None:
    """Show how two runs differ in answer, members and spend."""
    first, last = (ids[:-1], ids[-1]) if ids else ([], None)
    if len(first) > 1:
        raise UsageError("diff takes at most two runs.")
    new = find_run(target.db, last)
    if (source := first[0] if first else new.forked_from_run_id) is None:
        raise UsageError(f"Run {short(new.run_id)} is not a fork of another. Name two runs: teamtape diff OLD NEW")
    Difference(find_run(target.db, source), new).print(out)
