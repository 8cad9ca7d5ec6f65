"""Takes a program's actions through the public API, and describes what came of each."""

import json
import re
from collections.abc import AsyncIterator, Callable, Container
from dataclasses import replace
from pathlib import Path
from typing import Any

from generated import behaviour, program as p
from generated.building import Answer, as_shown, build, dependency
from teamtape import File, Requirement, RunOutput, RunStatus, SqliteDb
from teamtape.events import TextDelta, TextDiscarded

# From a warning's words to its kind, and what it is about.
_WARNINGS = {
    "converted": r"session_state\['(\w+)'\].* stored and read back",
    "clash": r"session_state\['(\w+)'\] in parallel",
    "other turn": r"Another turn changed session_state\['(\w+)'\]",
    "not kept": r"(\w+) failed, so its changes",
}


class Runner:
    def __init__(self, program: p.Program, db: SqliteDb, folder: Path, logged: Callable[[str], str]) -> None:
        """`logged` gives all that was logged about a run, by its id."""
        self._program, self._db, self._logged = program, db, logged
        self._log = folder / f"{program.seed}.jsonl"
        self._top = build(program, db, str(self._log))
        self._runs: dict[str, RunOutput] = {}
        self._limits: dict[str, p.Limit] = {}

    async def outcomes(self) -> AsyncIterator[p.Outcome]:
        for action in self._program.actions:
            if self._program.built_per_request:
                self._top = build(self._program, self._db, str(self._log))
            self._log.write_text("")
            outcome = p.Outcome()
            try:
                await self._perform(action, outcome)
            except ValueError as error:
                outcome.raised = "ValueError" if type(error) is ValueError and "amount" in str(error) else repr(error)
            self._read_log(outcome)
            if outcome.status != "PAUSED":
                await self._read_session(action.session, outcome)
            yield outcome

    def _id(self, name: str) -> str:
        return f"{self._program.seed}-{name}"

    async def _perform(self, action: p.Action, outcome: p.Outcome) -> None:
        top, session_id = self._top, self._id(action.session)
        if isinstance(action, p.Select):
            earlier = len(self._logged(run_id := self._id(action.run)))
            await top.aselect_run(run_id, session_id=session_id)
            outcome.warnings = sorted(map(_kind, self._logged(run_id)[earlier:].splitlines()))
        elif isinstance(action, p.ForkSession):
            up_to = action.up_to and self._id(action.up_to)
            await top.afork_session(self._id(action.source), up_to_run_id=up_to, new_session_id=session_id)
        else:
            run = self._runs[action.run] = await self._run(action, outcome)
            _describe(run, outcome, self._logged(run.run_id))

    async def _run(self, action: p.Ask | p.Resume | p.Fork, outcome: p.Outcome) -> RunOutput:
        top, run_id, texts = self._top, self._id(action.run), {}
        options = {"session_id": self._id(action.session), "stream": action.stream}
        if action.gives_dependency:
            options["dependencies"] = {"tenant": dependency(self._program, f"#tenant.{action.session}")}
        if isinstance(action, p.Ask):
            started = top.arun(f"#{action.run}", run_id=run_id, **options, **self._ask_options(action))
        elif isinstance(action, p.Resume):
            paused = await top.aget_run_output(run_id)
            for requirement in paused.requirements:
                _decide(requirement, action.decisions.get(requirement.tool_args["amount"]))
            started = top.acontinue_run(paused, **options)
        else:
            source = self._id(action.source)
            started = top.acontinue_run(run_id=source, new_run_id=run_id, **options, **self._fork_options(action))
        run = await _finish(started, texts)
        while (limit := self._limits.get(action.run)) and run.stop_reason == limit.name and len(outcome.stops) < 100:
            outcome.stops.append((limit.name, getattr(run.metrics, limit.name.removeprefix("max_"))))
            self._limits[action.run] = replace(limit, first=limit.first + limit.step)
            raised = {limit.name: limit.first + limit.step}
            run = await _finish(top.acontinue_run(run, extend_limits=raised, **options), texts)
        outcome.streamed = sorted((member, text) for (_, member), text in texts.items())
        return run

    def _ask_options(self, action: p.Ask) -> dict[str, Any]:
        options = {"session_state": action.state, "permissions": [behaviour.PERMISSION] * action.permitted}
        if kind := self._program.attaches:
            options["files"] = [File(content=f"{'%PDF-1.4 ' * (kind == 'pdf')}#file.{action.run}", name="brief")]
        if action.limit:
            self._limits[action.run] = action.limit
            options["limits"] = {action.limit.name: action.limit.first}
        return options

    def _fork_options(self, action: p.Fork) -> dict[str, Any]:
        options: dict[str, Any] = {"replace_original": False} if action.keeps_source else {}
        if action.steered:
            options["additional_instructions"] = f"#steer.{action.run}"
        match action:
            case p.Regenerate():
                options["regenerate"] = True
            case p.Rerun():
                options["rerun"] = action.member
            case p.Correct():
                [member] = [each for each in self._program.top.members if each.name == action.member]
                options["outputs"] = {action.member: behaviour.correction(member, action.run)}
            case p.ContinueFrom():
                options["continue_from"] = _after_batches(self._runs[action.source], action.batches)
            case p.FollowUp():
                options["input"] = f"#{action.run}"
        return options

    async def _read_session(self, name: str, outcome: p.Outcome) -> None:
        session = await self._top.aget_session(self._id(name))
        kept = [run for run in session.runs if not run.parent_run_id and run.status is RunStatus.completed]
        outcome.session_state = session.session_state
        outcome.kept = sorted(run.run_id.partition("-")[2] for run in kept)

    def _read_log(self, outcome: p.Outcome) -> None:
        entries = sorted(map(json.loads, self._log.read_text().splitlines()))
        outcome.requests = [(entry[1], tuple(entry[2])) for entry in entries if entry[0] == "request"]
        outcome.tools_run = [tuple(entry[1:]) for entry in entries if entry[0] == "tool"]


async def _finish(started: Any, texts: dict[tuple[str, str], str]) -> RunOutput:
    """Wait for the run, and collect the text that a listener is left with."""
    if not isinstance(started, AsyncIterator):
        return await started
    async for event in started:
        if isinstance(event, TextDelta):
            texts[event.run_id, event.member] = texts.get((event.run_id, event.member), "") + event.content
        elif isinstance(event, TextDiscarded):
            texts.pop((event.run_id, event.member), None)
    return event


def _decide(requirement: Requirement, decision: str | None) -> None:
    amount = requirement.tool_args["amount"]
    match decision:
        case "confirm":
            requirement.confirm(by="ops")
        case "edit":
            requirement.confirm(by="ops", tool_args={"amount": amount + behaviour.EDITED})
        case "edit_in_place":
            requirement.tool_args["amount"] += behaviour.EDITED
            requirement.confirm(by="ops")
        case "edit_wrongly":
            requirement.confirm(by="ops", tool_args={"amount": "plenty"})
        case "reject":
            requirement.reject(note=f"#reject{amount}")
        case "provide":
            requirement.provide_result(f"#provide{amount}")


def _after_batches(run: RunOutput, batches: int) -> int | str:
    roles = [message.role for message in run.messages]
    question = max(n for n, message in enumerate(run.messages) if message.content == run.input)
    ends = [n for n in range(question + 1, len(roles)) if roles[n - 1] == "tool" != roles[n]]
    return ends[batches - 1] if batches else "last_user"


def _describe(run: RunOutput, outcome: p.Outcome, logged: Container[str]) -> None:
    outcome.status, outcome.stop_reason = run.status.value, run.stop_reason
    outcome.content = run.content.model_dump() if isinstance(run.content, Answer) else run.content
    outcome.waiting = sorted((each.member, each.tool_name, each.tool_args["amount"]) for each in run.requirements)
    outcome.model_calls, outcome.tool_calls = run.metrics.model_calls, run.metrics.tool_calls
    outcome.reported = run.metrics.reasoning_tokens
    if run.is_paused or "'tenant'" in (run.error or ""):
        return
    outcome.error, outcome.state = behaviour.marks(run.error), run.session_state
    outcome.warnings = sorted({_kind(each) if each in logged else ("not logged", each) for each in run.warnings})
    if run.status is RunStatus.completed:
        outcome.messages = as_shown(run.messages[1:])
        outcome.reasoning = behaviour.marks(run.messages[-1].reasoning)
        outcome.own_calls = [each.tool_args["amount"] for each in run.tools]


def _kind(warning: str) -> tuple[str, str]:
    found = ((kind, match[1]) for kind, words in _WARNINGS.items() if (match := re.search(words, warning)))
    return next(found, ("unknown", warning))
