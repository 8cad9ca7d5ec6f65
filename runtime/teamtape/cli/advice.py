"""The library's advice names Python's keywords. At a terminal, these are the words for the same things."""

import re

AT_A_TERMINAL = {
    "fork=True": "--fork",
    "additional_instructions=": "--instructions",
    "accept_changes=True": "--accept-changes",
    "rerun=": "--member",
    "continue_from=": "--from",
    "again. Pass model=": "again. Pass --model",
    "continue_run(run_id=..., model=...)": "teamtape resume --model NAME, by its name in the team's file",
    "Call continue_run without regenerate": "Use teamtape resume",
    "continue_run() or recover()": "teamtape resume",
    "reuse=": "--reuse",
    "limits=": "--limit",
    "without id=": "without --id",
    'encoding="cp1252"': "--encoding cp1252",
    "prices=Prices(input=..., output=...)": "prices: {input: ..., output: ...}",
    'Graph([("a", "b"), ("b", END)])': "protocol: {name: graph, edges: [[a, b], [b, end]]}",
}
_KEYWORDS = re.compile(rf"\b({'|'.join(map(re.escape, AT_A_TERMINAL))})(?P<value>['\d-])?")


def for_a_terminal(message: str) -> str:
    def reworded(found: re.Match[str]) -> str:
        return AT_A_TERMINAL[found[1]] + (f" {found['value']}" if found["value"] else "")

    return _KEYWORDS.sub(reworded, message)
