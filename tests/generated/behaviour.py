"""What a program's own code does. This is the user's part, so the real runs and the model share it."""

import json
import re
import zlib
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from generated.program import Agent, Member, Shown, State, View

DEFAULT_STATE = {"total": 1, "count": 0, "log": [], "table": {}}
PERMISSION, REGION = "#permit", "#region"
EDITED = 1000
"""What an approver adds to an amount."""
MAX_TOKENS, MAX_RESULT_CHARS = 2000, 2000
FILLER = " and so on" * 150


def marks(*values: Any) -> list[str]:
    return sorted(set(re.findall(r"#\w+(?:\.\w+)*", " ".join(map(str, values)))))


def line(role: str, *values: Any) -> str:
    return " ".join([f"{role}:", *marks(*values)])


def short_hash(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True, default=str).encode()) % 16**4:04x}"


def _crash(state: State, amount: int) -> None:
    state["log"].append("lost")
    raise RuntimeError(f"#crash{amount}")


EFFECTS: dict[str, Callable[[State, int], object]] = {
    "add": lambda state, amount: state.update(total=(2 * state["total"] + amount) % 9973),  # The order matters.
    "count": lambda state, amount: state.update(count=state["count"] + 1),
    "append": lambda state, amount: state["log"].append(amount),
    "clear": lambda state, amount: state.update(log=[-amount]),
    "put": lambda state, amount: state["table"].update({f"k{amount % 4}": f"v{amount % 3}"}),
    "label": lambda state, amount: state.update(label="odd" if amount % 2 else "even"),
    "drop": lambda state, amount: state.pop("label", None),
    "decimal": lambda state, amount: state.update(price=Decimal(amount)),
    "tuple": lambda state, amount: state.update(pair=(amount, 0)),
    "number_key": lambda state, amount: state.update(by_id={amount: "x"}),
    "collide": lambda state, amount: state.update(by_id={amount: "x", str(amount): "y"}),
    "crash": _crash,
}

OTHER_TOOLS = {
    "echo": "takes no run_context",
    "lookup": "reads a dependency of the call, and one of the team",
    "note": "is a method of a toolkit, which keeps the amounts",
    "relay": "calls a tool that needs a confirmation, with its own amount",
    "overpay": "calls that tool with another amount",
}


def change_state(effect: str, state: State, amount: int) -> str:
    before = short_hash(state)
    EFFECTS[effect](state, amount)
    return f"#{effect}{amount}.{before}"


def note(notes: list[int], amount: int) -> str:
    notes.append(amount)
    return "#notes." + ".".join(map(str, notes))


def sign(state: State, who: str) -> None:
    """What a hook writes."""
    state["log"].append(who)


def edited(content: Any, name: str) -> Any:
    """What a post-hook makes of an answer."""
    return content | {"text": edited(content["text"], name)} if isinstance(content, dict) else f"{content} #post.{name}"


def vote(output: Any) -> int:
    return int(short_hash(marks(output)), 16) % 3


def answer(name: str, shown: Shown, reviews: bool = False, schema: bool = False) -> Any:
    text = f"#{name}.{short_hash(shown)} is my answer"
    if reviews:
        return {"approved": vote(text) > 0, "feedback": text}
    return {"text": text, "score": 1} if schema else text


def as_text(output: Any) -> str:
    return output if isinstance(output, str) else json.dumps(output)


def draft(agent: Agent, output: Any = None) -> str:
    """A value that fits the schema, and is not the answer."""
    if agent.reviews:
        return json.dumps({"approved": not (output and output["approved"]), "feedback": "#draft"})
    return json.dumps({"text": "#draft", "score": 7})


def broken_json(agent: Agent) -> str:
    return f'{{"first_try": {draft(agent)}, "and then'


def is_question(each: str) -> bool:
    return bool(re.match(r"user:.* #q\d", each))


def given(run: str) -> list[tuple[str, str]]:
    """A conversation that comes with the question."""
    return [(role, f"#given.{role}.{run}") for role in ("system", "user", "assistant")]


def instructions(state: State) -> str:
    return f"#orders.{short_hash(state)}"


def despite_compaction(shown: Shown, view: View) -> Shown:
    """What is fixed about a request whose summaries have been replaced by what they stand for.

    The user's messages may have moved past calls, so their order is compared apart.
    """
    start = max(number for number, each in enumerate(shown) if is_question(each) or each.startswith("brief"))
    if view != "whole":
        said = [each for each in shown[:start] if re.match(r"(system|assistant):|user:.* #(q\d|say|given)", each)]
        shown = (*([line("earlier", said)] if view == "marks" else said), *shown[start:])
    return tuple(sorted(shown, key=lambda each: each.startswith("user")))


def replies_made(shown: Shown) -> tuple[int, bool]:
    """How many replies with calls follow the question, and whether an answer does, which was sent back."""
    start = max(number for number, each in enumerate(shown) if is_question(each))
    roles = [each.partition(":")[0] for each in shown[start:]]
    return roles.count("calls"), "assistant" in roles


def task(team: str, reply: int, place: int) -> str:
    return f"#task.{team}.{reply}.{place}"


def correction(member: Member, run: str) -> Any:
    """What a person puts in place of a member's output."""
    return {"text": f"#fixed.{run}", "score": 1} if getattr(member, "schema", False) else f"#fixed.{run}"
