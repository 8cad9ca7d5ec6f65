"""Earlier runs as the turns that a later run is shown.

A run's history is read latest first, until its window is full or a summary covers the rest. Within one turn, keys
put first the conversation that the caller gave, then a member's own runs, and last the top run.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from teamtape.core import transcript
from teamtape.core.budget import estimate_tokens
from teamtape.core.clipping import FEWEST_CHARS, chars_in, clipped, clipped_message
from teamtape.core.ids import SEPARATOR
from teamtape.core.replay import ReplayedRuns, children, family, held_calls
from teamtape.core.state import RunState, StepState
from teamtape.schema.base import as_text, digest
from teamtape.schema.chat import Message, Text, Window, content_of
from teamtape.schema.events import Place, Replied, RunStatus
from teamtape.schema.history import ContextLimit, EarlierTurn, History, TurnKey

TOP = 1_000_000
"""The index of a turn's top run."""
_NOTED_CHARS = 500


class HistoryBuilder:
    def __init__(self, window: Window) -> None:
        self._window = window
        self._turns: list[EarlierTurn] = []
        self._limits: dict[str, ContextLimit] = {}
        self._runs = self._tokens = 0
        self._is_full = self._needs_summary = False
        self.summary: EarlierTurn | None = None

    def add(
        self, replay: ReplayedRuns, run: RunState, key: TurnKey, compaction: StepState | None, counts: bool = True
    ) -> bool:
        """Take the next older run, and its `compaction` if that still holds. Returns whether more is wanted."""
        self._note_limits(replay)
        place = None
        if compaction and compaction.covers and self.summary is None:
            self.summary, place = _summary_turn(compaction), compaction.covers.place
            self._needs_summary = place is not None
        for turn in reversed([*_given_turns(run, key[0]), _own_turn(replay, run, key, place)]):
            if self.summary and turn.key <= self.summary.key:
                return False
            if (fitting := self._fitting(turn)) is None:
                self._is_full = True
                return False
            self._turns.append(fitting)
        self._runs += counts
        self._is_full = self._runs == self._window.runs
        return not self._is_full

    def build(self) -> History:
        """A summary is left out if all that it covers is outside the window."""
        summary = [self.summary] if self.summary and (self._needs_summary or not self._is_full) else []
        return History(turns=(*summary, *reversed(self._turns)), limits=self._limits)

    def _fitting(self, turn: EarlierTurn) -> EarlierTurn | None:
        """A large turn is shortened, or it would hide every turn before it."""
        if (most := self._window.tokens) is None:
            return turn
        forms = [turn]
        if self._tokens + (size := estimate_tokens(turn.messages)) > most and size > most // 2:
            # In characters, `most` is a quarter of the window.
            lengths = [max(length, FEWEST_CHARS) for length in (most, most // 8)]
            wholes = [turn, dialogue(turn)] if size > most else [turn]
            forms = [shortened(whole, length) for whole in wholes for length in lengths]
            forms = [form for form in forms[:-1] if estimate_tokens(form.messages) <= most // 2] + forms[-1:]
        for form in forms:
            if self._tokens + (size := estimate_tokens(form.messages)) <= most:
                self._tokens += size
                lost = 0 if form is turn else chars_in(turn.messages) - chars_in(form.messages)
                return form.model_copy(update={"cut_chars": lost}) if lost else form
        return None

    def _note_limits(self, replay: ReplayedRuns) -> None:
        for row in reversed(replay.rows[replay.snapshot.tapes[-1].run_id]):
            for event in row.events:
                if isinstance(event, Replied) and event.limit:
                    self._limits.setdefault(event.limit.model, event.limit)


def shortened(turn: EarlierTurn, max_chars: int | None) -> EarlierTurn:
    if max_chars is None:
        return turn
    return turn.model_copy(update={"messages": tuple(clipped_message(each, max_chars) for each in turn.messages)})


def dialogue(turn: EarlierTurn) -> EarlierTurn:
    """Only what the user said and was told."""
    if not turn.inner:
        return turn
    inner = set(turn.inner)
    kept = tuple(message for index, message in enumerate(turn.messages) if index not in inner)
    return turn.model_copy(update={"messages": kept, "inner": ()})


# One run's turns.


def _is_unchecked(run: RunState) -> bool:
    return run.definition.outline.checks_input and "pre" not in run.checks


def _given_turns(run: RunState, number: int) -> list[EarlierTurn]:
    """Each begins at a message of the user's."""
    groups: list[list[Message]] = []
    for message in transcript.given_messages(run):
        if message.role == "user" or not groups:
            groups.append([])
        groups[-1].append(message)
    return [
        EarlierTurn(
            key=(number, index - len(groups)),
            messages=tuple(group),
            inner=tuple(place for place, each in enumerate(group) if each.tool_calls or each.role == "tool"),
            unchecked=int(_is_unchecked(run) and group[0].role == "user"),
        )
        for index, group in enumerate(groups)
    ]


def _own_turn(replay: ReplayedRuns, run: RunState, key: TurnKey, covered: Place | None) -> EarlierTurn:
    if answered := run.status is RunStatus.completed:
        lines = [entry for entry in transcript.entries(run) if not entry.steering]
    else:
        # A reply without calls may be an answer that has not passed the post-hooks or the reviewer.
        lines = [
            each
            for each in transcript.closed_entries(run)
            if not (each.steering or (transcript.is_answer(each.message) and not each.answered))
        ]
    lines = uncovered(lines, covered)
    messages = [_question(run), *(entry.message for entry in lines)]
    inner = [index for index, entry in enumerate(lines, 1) if not (entry.heard or entry.answered)]
    unchecked = 0
    if not answered:
        messages += [Message.of("user", each.text) for each in run.inbox.values()]
        if _is_unchecked(run):
            unchecked = sum(message.role == "user" for message in messages)
        elif run.definition.outline.checks_input:
            unchecked = len(run.inbox)
        messages.append(Message.of("assistant", _unanswered(replay, run)))
    elif inner and transcript.is_answer(messages[inner[-1]]):
        inner.pop()
    by = run.ended.by if answered and run.ended else None
    return EarlierTurn(key=key, messages=tuple(messages), inner=tuple(inner), by=by, unchecked=unchecked)


def _question(run: RunState) -> Message:
    question, plain = transcript.question(run), run.started.unsteered
    if plain is None or run.input != run.started.input:  # What a pre-hook made of it is all that a model may see.
        return question
    return Message(role="user", parts=(Text(text=as_text(plain)), *question.parts[1:]))


def uncovered(lines: list[transcript.Entry], covered: Place | None) -> list[transcript.Entry]:
    """The user's own words are never summarised within their turn."""
    return (
        lines if covered is None else [each for each in lines if each.place >= covered or each.heard or each.steering]
    )


def _unanswered(replay: ReplayedRuns, run: RunState) -> str:
    """It names what members did, which no result tells of, so that the next turn does not do it again."""
    held = [call for _, call in held_calls(replay, run)] if run.status is RunStatus.paused else []
    notes = ["This turn is paused, and has no answer yet." if held else "This turn was interrupted, and has no answer."]
    for member in list(family(replay, run))[1:]:
        for call in (call for step in member.steps for call in step.calls if call.attempts):
            ended = call.ended
            result = (
                "an unknown outcome"
                if ended is None
                else as_text(ended.output)
                if ended.error is None
                else f"Error: {ended.error}"
            )
            notes.append(
                clipped(f"{member.name} called {call.call.name}({as_text(call.arguments)}): {result}", _NOTED_CHARS)
            )
    notes += [
        clipped(f"{call.call.name}({as_text(call.arguments)}) waits for a person.", _NOTED_CHARS) for call in held
    ]
    return "[" + "\n".join(notes) + "]"


def _summary_turn(compaction: StepState) -> EarlierTurn:
    assert compaction.covers is not None and compaction.result is not None
    also = ", and of the work done so far on the message that follows" if compaction.covers.place else ""
    told = Message.of("user", f"A summary of the conversation before this{also}:\n{compaction.result.output}")
    # With a reply, since some chat templates refuse two user messages in a row.
    return EarlierTurn(key=compaction.covers.through, messages=(told, Message.of("assistant", "Noted.")), summary=True)


# What a run is shown.


def _unchecked_places(turn: EarlierTurn) -> list[int]:
    return [index for index, each in enumerate(turn.messages) if each.role == "user"][-turn.unchecked :]


def unchecked_messages(history: History) -> dict[str, Message]:
    """By digest, the words of unfinished turns that no pre-hook has seen. A run sees those that pass its own."""
    messages = (turn.messages[at] for turn in history.turns if turn.unchecked for at in _unchecked_places(turn))
    return {_digest(message): message for message in messages}


def _digest(message: Message) -> str:
    return digest(*map(content_of, message.parts))


def with_text(message: Message, text: str) -> Message:
    attached = (part for part in message.parts if not isinstance(part, Text))
    return message if text == message.content else Message(role=message.role, parts=(Text(text=text), *attached))


def _checked(turn: EarlierTurn, passed: Mapping[str, str]) -> list[EarlierTurn]:
    """With only what the pre-hooks let through. A turn goes if none of the user's words are left."""
    kept = dict(enumerate(turn.messages))
    for at in _unchecked_places(turn):
        if (text := passed.get(_digest(kept[at]))) is None:
            del kept[at]
        else:
            kept[at] = with_text(kept[at], text)
    inner = tuple(place for place, at in enumerate(kept) if at in turn.inner)
    checked = turn.model_copy(update={"messages": tuple(kept.values()), "inner": inner, "unchecked": 0})
    return [checked] if any(each.role == "user" for each in checked.messages) else []


def earlier_turns(run: RunState, history: History) -> list[EarlierTurn]:
    """All that comes before the question, with the run's own latest summary in place of what that covers."""
    passed = run.checks["pre"].earlier if "pre" in run.checks else {}
    turns = [each for turn in history.turns for each in (_checked(turn, passed) if turn.unchecked else [turn])]
    if run.given and run.started.turn:
        turns += _given_turns(run, run.started.turn.number)
    if run.compactions and (compaction := run.compaction):
        summary = _summary_turn(compaction)
        return [summary, *(turn for turn in turns if turn.key > summary.key)]
    return turns


def conversation_of(run: RunState, history: History) -> History:
    """What a team shows its members."""
    if not (history.turns or run.given):
        return history
    return History(turns=tuple(map(dialogue, earlier_turns(run, history))), limits=history.limits)


def merged(conversation: History, own: History, name: str, window: Window) -> History:
    """A member's own runs within its team's conversation. A turn that it answered itself is shown once, as it ended."""
    if window.tokens is not None:
        room = window.tokens - sum(estimate_tokens(turn.messages) for turn in own.turns)
        sizes = accumulate(estimate_tokens(turn.messages) for turn in reversed(conversation.turns))
        first = len(conversation.turns) - sum(size <= room for size in sizes)
        authored = tuple(
            turn
            for turn in conversation.turns[:first]
            if turn.by == name and turn.key[0] in {each.key[0] for each in own.turns}
        )
        conversation = conversation.model_copy(update={"turns": authored + conversation.turns[first:]})
    if not (conversation.turns and own.turns):
        return History(turns=conversation.turns or own.turns, limits=conversation.limits | own.limits)
    delivered = {turn.key[0]: turn.messages[-1] for turn in conversation.turns if turn.by == name}
    runs = list(own.turns)
    for index, turn in reversed(list(enumerate(runs))):
        if (
            not turn.summary
            and transcript.is_answer(turn.messages[-1])
            and (answer := delivered.pop(turn.key[0], None))
        ):
            runs[index] = turn.model_copy(update={"messages": (*turn.messages[:-1], answer)})
    answers = {(turn.key[0], turn.messages[-1].content) for turn in runs if not turn.summary}
    covered = own.turns[0].key if own.turns[0].summary else (0, 0)
    others = (
        turn
        for turn in conversation.turns
        if (turn.key > covered or turn.key == (0, 0))
        and (turn.summary or turn.key[1] < TOP or (turn.key[0], turn.messages[-1].content) not in answers)
    )
    turns = sorted([*runs, *others], key=lambda turn: turn.key)
    return History(turns=tuple(turns), limits=conversation.limits | own.limits)


def runs_of(name: str, replay: ReplayedRuns, top: RunState, before: str | None = None) -> list[tuple[int, RunState]]:
    """A member's completed runs under `top`, each with its place among all of those. A team follows its members.

    With `before`, only those that had ended when that run was asked.
    """
    path = [int(number) for number in before.split(SEPARATOR)[1:]] if before else None
    runs = enumerate(_below(replay, top, path))
    return [(place, run) for place, run in runs if run and run.name == name and run.status is RunStatus.completed]


def _below(replay: ReplayedRuns, run: RunState, path: Sequence[int] | None) -> Iterator[RunState | None]:
    """None keeps the place of a run whose work a later one took up, and so holds too."""
    asked = run.steps[path[0]] if path else None
    resumed = {step.plan.resumes for step in run.steps[: asked.id + 1 if asked else None]}
    for step, child in children(replay, run):
        if step is asked and path and path[1:]:
            yield from _below(replay, child, path[1:])
        elif asked is None or step.id < asked.group:
            yield from (None if step.id in resumed else each for each in (*_below(replay, child, None), child))
