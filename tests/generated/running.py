"""Takes a program's actions through the public API, and describes what came of each."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Container
from dataclasses import replace
from pathlib import Path
from typing import Any

from generated import behaviour, program as p
from generated.building import SUMMARY_TOKENS, Answer, as_shown, build, dependency, hold_file, read_log
from teamtape import File, Requirement, RunOutput, RunStatus, SessionBusyError, SqliteDb
from teamtape.events import TextDelta, TextDiscarded

# From a warning's words to its kind, and what it is about.
_WARNINGS = {
    "converted": r"session_state\['(\w+)'\].* stored and read back",
    "clash": r"session_state\['(\w+)'\] in parallel",
    "other turn": r"Another turn changed session_state\['(\w+)'\]",
    "not kept": r"(\w+) failed, so its changes",
    "hook's change": r"What a (pre)-hook changes in session_state is kept only for the question",
    "not shown": r"(\w+) is not shown the team's conversation",
    "unseen": r"ended before it saw \d+ of the (messages)",
}


class Runner:
    def __init__(self, program: p.Program, db: SqliteDb, folder: Path, logged: Callable[[str], str]) -> None:
        """`logged` gives all that was logged about a run, by its id."""
        self._program, self._db, self._logged = program, db, logged
        self._log = folder / f"{program.seed}.jsonl"
        self._top = build(program, db, str(self._log))
        self._runs: dict[str, RunOutput] = {}
        self._limits: dict[str, p.Limit] = {}
        self._summarised: set[str] = set()
        """The answers that the top has summarised since anything gave it cause to begin again."""
        self._summarised_by: dict[str, set[str]] = {}

    async def outcomes(self) -> AsyncIterator[p.Outcome]:
        for action in self._program.actions:
            if self._program.built_per_request:
                self._top = build(self._program, self._db, str(self._log))
            self._log.write_text("")
            outcome = p.Outcome()
            try:
                await (self._perform_held if action.meanwhile else self._perform)(action, outcome)
            except ValueError as error:
                outcome.raised = "ValueError" if type(error) is ValueError and "amount" in str(error) else repr(error)
            self._read_log(action, outcome)
            if outcome.status != "PAUSED":
                await self._read_session(action.session, outcome)
            yield outcome

    def _id(self, name: str) -> str:
        return f"{self._program.seed}-{name}"

    async def _perform_held(self, action: p.Action, outcome: p.Outcome) -> None:
        hold = hold_file(self._log, action.meanwhile.who)
        hold.write_text(str(action.meanwhile.call))
        running, queued = asyncio.create_task(self._perform(action, outcome)), {}
        try:
            while ["held"] not in read_log(self._log):
                if running.done():
                    outcome.faults.append("The call that should be held was never made.")
                    return await running
                await asyncio.wait([running], timeout=0.01)
            for other in action.meanwhile.actions:
                outcome.meanwhile.append(result := p.Outcome())
                if getattr(other, "if_busy", None) == "queue":
                    queued[other.run] = result
                    run = await self._top.asubmit(**self._options(other), **self._ask_options(other))
                    result.faults += [f"A queued run reads {run.status}."] * (run.status is not RunStatus.running)
                else:
                    await self._perform(other, result)
        finally:
            hold.unlink()
        await running
        for name, result in queued.items():
            run = self._runs[name] = await self._top.await_run(self._id(name))
            _describe(run, result, "\n".join(run.warnings))  # Nobody waited for it, so its log may come later.
        return None

    async def _perform(self, action: p.Action, outcome: p.Outcome) -> None:
        top, session_id = self._top, self._id(action.session)
        if isinstance(action, p.Select):
            earlier = len(self._logged(run_id := self._id(action.run)))
            await top.aselect_run(run_id, session_id=session_id)
            outcome.warnings = sorted(map(_kind, self._logged(run_id)[earlier:].splitlines()))
        elif isinstance(action, p.ForkSession):
            ends = {"up_to_run_id": action.up_to, "before_run_id": action.before}
            ends = {option: self._id(run) for option, run in ends.items() if run}
            await top.afork_session(self._id(action.source), **ends, new_session_id=session_id)
        elif isinstance(action, p.Send):
            outcome.accepted = await top.asend(self._id(action.run), action.text, session_id=session_id)
        else:
            try:
                run = self._runs[action.run] = await self._run(action, outcome)
            except SessionBusyError:
                outcome.raised = "SessionBusyError"
                outcome.faults += ["A rejected run is stored."] * bool(await top.aget_run_output(self._id(action.run)))
            else:
                _describe(run, outcome, self._logged(run.run_id))
                echoed = [each.result or "" for each in run.tools if "#echo" in (each.result or "")]
                if self._program.cuts_results and not all("#middle" in result for result in echoed):
                    outcome.faults.append("A long result is not stored whole.")

    def _options(self, action: p.Action) -> dict[str, Any]:
        options: dict[str, Any] = {"session_id": self._id(action.session)}
        if action.gives_dependency:
            options["dependencies"] = {"tenant": dependency(self._program, f"#tenant.{action.session}")}
        return options

    def _question(self, action: p.Ask | p.Fork) -> str:
        return f"#{action.run}" + behaviour.FILLER * self._program.compacts

    async def _run(self, action: p.Ask | p.Resume | p.Fork, outcome: p.Outcome) -> RunOutput:
        top, run_id, texts = self._top, self._id(action.run), {}
        options = self._options(action) | {"stream": action.stream}
        if isinstance(action, p.Ask):
            started = top.arun(**options, **self._ask_options(action))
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
        outcome.streamed = sorted(
            (member, re.sub(f" ?{behaviour.FILLER.strip()} ?", "", text)) for (_, member), text in texts.items()
        )
        outcome.streamed = [each for each in outcome.streamed if each[1]]
        return run

    def _ask_options(self, action: p.Ask) -> dict[str, Any]:
        options = {"session_state": action.state, "permissions": [behaviour.PERMISSION] * action.permitted}
        options |= {"input": self._question(action), "run_id": self._id(action.run), "if_busy": action.if_busy}
        if action.gives_conversation:
            messages = [*behaviour.given(action.run), ("user", options["input"])]
            options["input"] = [{"role": role, "content": text} for role, text in messages]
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
                if action.adds_words:
                    options["input"] = f"#say.{action.run}"
            case p.Edit():
                options["edit"] = self._question(action)
            case p.FollowUp():
                options["input"] = self._question(action)
        return options

    async def _read_session(self, name: str, outcome: p.Outcome) -> None:
        session = await self._top.aget_session(self._id(name))
        kept = [run for run in session.runs if not run.parent_run_id and run.status is RunStatus.completed]
        outcome.session_state = session.session_state
        outcome.kept = sorted(run.run_id.partition("-")[2] for run in kept)

    def _read_log(self, action: p.Action, outcome: p.Outcome) -> None:
        entries = sorted(read_log(self._log))
        outcome.faults += [entry[1] for entry in entries if entry[0] == "fault"]
        lines = [each for entry in entries if entry[:2] == ["summary", self._program.top.name] for each in entry[2]]
        self._check_summaries(action, [each for each in lines if re.match(r"assistant:.* #[aft]\d", each)], outcome)
        outcome.requests = [(entry[1], tuple(entry[2])) for entry in entries if entry[0] == "request"]
        outcome.tools_run = [tuple(entry[1:]) for entry in entries if entry[0] == "tool"]

    def _check_summaries(self, action: p.Action, answers: list[str], outcome: p.Outcome) -> None:
        """A question shares the summaries of the questions before it, and a fork those of its source."""
        is_plain = isinstance(action, p.Ask) and not action.meanwhile
        shared = self._summarised if is_plain else set()
        if isinstance(action, p.Fork) and not action.meanwhile:
            shared = self._summarised_by.get(action.source, set())
        outcome.faults += [f"Summarised again: {each}" for each in answers if each in shared]
        if is_plain:
            self._summarised_by[action.run] = set(answers)
        self._summarised = self._summarised | set(answers) if is_plain and outcome.status == "COMPLETED" else set()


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
    summaries, outcome.reported = divmod(run.metrics.reasoning_tokens, SUMMARY_TOKENS)
    outcome.model_calls, outcome.tool_calls = run.metrics.model_calls - summaries, run.metrics.tool_calls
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
