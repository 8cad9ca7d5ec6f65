"""From a program to real agents and teams. Their code notes what it is given in a file, which any process can reach."""

import asyncio
import functools
import json
import re
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel, field_validator

from generated import behaviour, program as p, summaries
from generated.behaviour import line
from teamtape import (
    Agent,
    Brief,
    Compaction,
    Decision,
    File,
    Message,
    Model,
    ModelError,
    OutputCheckError,
    Resource,
    RunContext,
    SqliteDb,
    Team,
    protocols as protocol,
    tool,
)
from teamtape.models import ModelReply, Text, Usage
from teamtape.testing import ScriptedModel, call

Code = Callable[..., Any]
SUMMARY_TOKENS = 1000
"""Each summary reports this many reasoning tokens, by which a run's summaries are counted."""


class Answer(BaseModel):
    text: str
    score: int

    @field_validator("score")
    @classmethod
    def _not_idempotent(cls, score: int) -> int:
        return score + 1


class QuickModel(ScriptedModel):
    """Without a fingerprint of its script at every call, which would take a third of the test's time."""

    describe = Model.describe


def build(program: p.Program, db: SqliteDb, log: str) -> Agent | Team:
    top = _member(program.top, log, SimpleNamespace(**vars(_plain(program)), views=p.views(program.top)))
    if program.compacts:
        top.compaction = Compaction(behaviour.MAX_TOKENS, instructions=summaries.INSTRUCTIONS)
    if program.cuts_results:
        top.max_tool_result_chars = behaviour.MAX_RESULT_CHARS
    top.db, top.session_state, top.dependencies = db, behaviour.DEFAULT_STATE, {"region": behaviour.REGION}
    return top


def dependency(program: p.Program, value: str) -> Any:
    def opened() -> Iterator[str]:
        yield value

    if program.dependency_as in ("resource", "run_resource"):
        return Resource(opened, scope="actor" if program.dependency_as == "resource" else "run")
    return value.ljust(150_000) if program.dependency_as else value


def as_shown(messages: Sequence[Message]) -> p.Shown:
    return tuple(map(_line, messages))


def _line(message: Message) -> str:
    text = " ".join([message.content or "", *(_said_in(part) for part in message.parts if isinstance(part, File))])
    if message.role == "tool":
        return summaries.result_line(text)
    return line("calls" if message.tool_calls else message.role, text)


def _said_in(file: File) -> str:
    return file.content.decode("latin-1")


def _record(log: str, *entry: Any) -> None:
    with open(log, "a") as file:
        file.write(json.dumps(entry) + "\n")


def read_log(log: Path) -> list[list[Any]]:
    """Without a line that is still being written."""
    return [json.loads(each) for each in log.read_text().split("\n")[:-1]]


def hold_file(log: str | Path, who: str) -> Path:
    """While it exists, the agent's call with the number in it does not return."""
    return Path(f"{log}.{who}")


async def _wait_if_held(log: str, who: str) -> None:
    try:
        number = int((hold := hold_file(log, who)).read_text())
    except FileNotFoundError:
        return
    if sum(entry[:2] == ["request", who] for entry in read_log(Path(log))) == number:
        _record(log, "held")
        while hold.exists():
            await asyncio.sleep(0.01)


def _faults(request: Any, compacts: bool) -> Iterator[str]:
    waiting: list[str] = []
    for message in request.messages:
        if (message.tool_call_id not in waiting) if message.role == "tool" else waiting:
            yield "A call is parted from its result."
        waiting = [each for each in waiting if each != message.tool_call_id] + [each.id for each in message.tool_calls]
    if waiting:
        yield "A call has no result."
    if compacts and sum(len(message.content or "") for message in request.messages) > 4 * behaviour.MAX_TOKENS:
        yield "A request is longer than max_tokens."


def _summary(request: Any, who: str, log: str) -> ModelReply:
    _record(log, "summary", who, lines := summaries.lines_in(request.messages[-1].content))
    message = Message.of("assistant", summaries.summarise(lines, Path(log).parent))
    return ModelReply(message=message, usage=Usage(output_tokens=SUMMARY_TOKENS, reasoning_tokens=SUMMARY_TOKENS))


def _plain(spec: Any) -> Any:
    """For a closure to hold. Fingerprints follow the classes of records, which is slow."""
    return SimpleNamespace(**{name: value for name, value in vars(spec).items() if not any(p.parts(value))})


def _member(spec: p.Member, log: str, program: p.Program) -> Any:
    if isinstance(spec, p.Function):
        return _function(_plain(spec), log, program)
    kinds = dict.fromkeys(each.tool for reply in spec.replies for each in reply.calls)
    options = {
        "name": spec.name,
        "model": QuickModel(_script(spec, log, program)),
        "tools": [_tool(kind, spec.name, log, program.cuts_results) for kind in kinds],
        "output_schema": Answer if spec.schema else None,
        "pre_hooks": [_pre_hook(_plain(spec))] if spec.pre_hook else [],
        "post_hooks": [_post_hook(_plain(spec))] if spec.post_hook else [],
        "tool_hooks": [_tool_hook(_plain(spec))] if spec.tool_hook else [],
        "limits": {"max_model_calls": None} | ({"max_rounds": 2} if getattr(spec, "reworks", False) else {}),
    }
    if spec.history:
        options |= {"add_history_to_context": True} | ({} if program.compacts else {"num_history_runs": spec.history})
    if spec.computes_instructions:
        options["instructions"] = _instructions
    if not isinstance(spec, p.Team):
        return Agent(**options)
    if spec.reviewer:
        options |= {"reviewer": spec.reviewer.name, "require_reviewer_approval": spec.requires_approval}
    members = [_member(each, log, program) for each in (*spec.members, spec.reviewer) if each]
    return Team(members, protocol=_protocol(spec), **options)


def _instructions(session_state: p.State) -> str:
    return behaviour.instructions(session_state)


def _protocol(team: p.Team) -> Any:
    match team.protocol:
        case "sequential":
            rework_to = team.members[0].name if team.reworks else None
            return protocol.Sequential(on_failure="skip" if team.skips_failures else "abort", rework_to=rework_to)
        case "hierarchical":
            return protocol.Hierarchical(supervisor=_supervisor(_plain(team)))
        case "graph":
            targets = [*map(list, team.waves[1:]), protocol.END]
            return protocol.Graph(list(zip(map(list, team.waves), targets, strict=True)), start=team.waves[0])
        case "debate":
            ties = "leader" if team.leader_breaks_ties else "first"
            return protocol.Debate(rounds=team.debate_rounds, ties=ties, key=behaviour.vote)
    return team.protocol


def _supervisor(team: p.Team) -> Code:
    async def supervise(brief: Brief) -> Decision:
        asked = [step for step in brief.steps if step.member != "supervisor"]
        if (place := len(asked)) < len(team.waves):
            task = behaviour.task(team.name, 0, place)
            return Decision(action="delegate", reason="Next.", assignee=team.waves[place][0], task=task)
        if any(step.ok for step in asked):
            return Decision(action="finish", reason="Done.")
        return Decision(action="abort", reason="#nothing")

    return supervise


def _script(agent: p.Agent, log: str, program: p.Program) -> Code:
    async def script(request: Any) -> Any:
        for fault in _faults(request, program.compacts):
            _record(log, "fault", f"{agent.name}: {fault}")
        if request.messages[0].content == summaries.INSTRUCTIONS:
            return _summary(request, agent.name, log)
        shown = summaries.expanded(as_shown(request.messages), Path(log).parent)
        made, sent_back = behaviour.replies_made(shown)
        if program.compacts:
            shown = behaviour.despite_compaction(shown, program.views[agent.name])
        _record(log, "request", agent.name, shown)
        await _wait_if_held(log, agent.name)
        output, calls = behaviour.answer(agent.name, shown, agent.reviews, agent.schema), []
        if made < len(agent.replies) and request.tool_choice != "none":
            text, calls = behaviour.FILLER * program.compacts, _calls(agent, made)
        elif agent.fails:
            raise ModelError(f"#fail.{agent.name}", "invalid")
        elif agent.broken_json_first and not sent_back:
            text = behaviour.broken_json(agent)
        else:
            text = behaviour.as_text(output)
        thought = f"Perhaps {behaviour.draft(agent, output)}"
        if agent.thinks and program.reasoning_field:
            message = Message(
                role="assistant", parts=[Text(text=text)] * bool(text), tool_calls=calls, reasoning=thought
            )
            return ModelReply(message=message)
        return [f"<think>{thought}</think>\n\n" * agent.thinks + text, *calls]

    return script


def _calls(agent: p.Agent, made: int) -> list[Any]:
    reply, task = agent.replies[made], functools.partial(behaviour.task, agent.name)
    calls = [call(each.tool.name, amount=each.amount) for each in reply.calls]
    for place, name in enumerate(reply.delegates):
        calls.append(call("delegate_task_to_member", member_id=name, task=task(made, place)))
    if reply.plans:
        tasks = [
            {"id": name, "member_id": name, "task": task(wave, place), "depends_on": ((), *reply.plans)[wave]}
            for wave, names in enumerate(reply.plans)
            for place, name in enumerate(names)
        ]
        calls.append(call("plan_tasks", tasks=tasks))
    if reply.transfers:
        calls.append(call("transfer_to_member", member_id=reply.transfers, task=task(made, 0)))
    return calls


class Notebook:
    """A toolkit with state. All that are built for one agent pickle alike."""

    def __init__(self, owner: str, log: str) -> None:
        self.owner, self.log, self.notes = owner, log, []

    def note(self, amount: int) -> str:
        _record(self.log, "tool", self.owner, "note", amount)
        return behaviour.note(self.notes, amount)


def _tool(spec: p.Tool, owner: str, log: str, is_long: bool) -> Any:
    if spec.effect == "note":
        return Notebook(owner, log).note
    function = _tool_function(spec.effect, spec.name, owner, log, is_long)
    function.__name__ = spec.name
    rules = {spec.gate: True} if spec.gate else {}
    if spec.needs_permission:
        rules["permission"] = behaviour.PERMISSION
    marked = tool(**rules)(_as_async(function) if spec.is_async else function)
    if spec.wrapper == "partial":
        return functools.partial(marked, unit="cents")
    return _decorated(marked, spec.is_async) if spec.wrapper else marked


def _tool_function(effect: str, name: str, owner: str, log: str, is_long: bool) -> Code:
    @tool(requires_confirmation=True)
    def pay(amount: int) -> str:
        _record(log, "tool", owner, "pay", amount)
        return "#paid"

    def echo(amount: int, unit: str = "cents") -> str:
        _record(log, "tool", owner, name, amount)
        return f"#echo{amount}" + f"{behaviour.FILLER * 2} #middle {behaviour.FILLER * 2}" * is_long

    def relay(amount: int, unit: str = "cents") -> str:
        _record(log, "tool", owner, name, amount)
        return pay(amount if effect == "relay" else amount + 1)

    def look_up(amount: int, run_context: RunContext, unit: str = "cents") -> str:
        _record(log, "tool", owner, name, amount)
        return f"{run_context.dependencies['tenant'].strip()} {run_context.dependencies['region']}"

    def write(amount: int, run_context: RunContext, unit: str = "cents") -> str:
        _record(log, "tool", owner, name, amount)
        return behaviour.change_state(effect, run_context.session_state, amount)

    return {"echo": echo, "relay": relay, "overpay": relay, "lookup": look_up}.get(effect, write)


def _as_async(function: Code) -> Code:
    @functools.wraps(function)
    async def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    return wrapper


def _decorated(function: Code, is_async: bool) -> Code:
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    async def async_wrapper(*arguments: Any, **keywords: Any) -> Any:
        return await function(*arguments, **keywords)

    return functools.wraps(function)(async_wrapper if is_async else wrapper)


def _function(spec: p.Function, log: str, program: p.Program) -> Code:
    def plain(brief: Brief, run_context: RunContext) -> Any:
        if program.functions_report:
            run_context.report_usage(input_tokens=0, output_tokens=1, reasoning_tokens=1, calls=0)
        told = (*map(_said_in, brief.files), brief.input, brief.task, brief.outputs, brief.feedback, brief.instructions)
        history = summaries.expanded(as_shown(brief.history), Path(log).parent)
        shown = (*history, line("brief", *told), f"state: {behaviour.short_hash(brief.session_state)}")
        if program.compacts:
            shown = behaviour.despite_compaction(shown, program.views[spec.name])
        _record(log, "request", spec.name, shown)
        if spec.effect:
            behaviour.EFFECTS[spec.effect](brief.session_state, int(spec.name[1:]))
        if spec.fails:
            raise RuntimeError(f"#fail.{spec.name}")
        if spec.transfers:
            arguments = {"member_id": spec.transfers, "task": behaviour.task(spec.name, 0, 0)}
            return protocol.Move(name="transfer_to_member", arguments=arguments)
        return behaviour.answer(spec.name, shown, spec.reviews)

    def generator(brief: Brief, run_context: RunContext) -> Iterator[str]:
        yield from re.findall(r"\S+\s*", plain(brief, run_context))

    async def async_generator(brief: Brief, run_context: RunContext) -> AsyncIterator[str]:
        for piece in generator(brief, run_context):
            yield piece

    styles = {"plain": plain, "async": _as_async(plain), "generator": generator, "async_generator": async_generator}
    styles[spec.style].__name__ = spec.name
    return styles[spec.style]


def _pre_hook(spec: p.Agent) -> Code:
    def pre_hook(run_input: Any, session_state: p.State) -> None:
        if spec.pre_hook == "edit":
            run_input.input_content += f" #pre.{spec.name}"
        elif spec.pre_hook == "write":
            behaviour.sign(session_state, f"pre:{spec.name}")
        elif run_input.additional_instructions is None:
            run_input.additional_instructions = f"#rule.{spec.name}"

    return pre_hook


def _post_hook(spec: p.Agent) -> Code:
    async def post_hook(run_output: Any, session_state: p.State) -> None:
        if spec.post_hook == "refuse":
            raise OutputCheckError(f"#refuse.{spec.name}")
        if spec.post_hook == "write":
            behaviour.sign(session_state, f"post:{spec.name}")
        elif spec.schema:
            run_output.content.text = behaviour.edited(run_output.content.text, spec.name)
        else:
            run_output.content = behaviour.edited(run_output.content, spec.name)

    return post_hook


def _tool_hook(spec: p.Agent) -> Code:
    async def stamp(function_call: Code, arguments: dict[str, Any]) -> str:
        return f"{await function_call(**arguments)} #stamp.{spec.name}"

    async def audit(function_call: Code, arguments: dict[str, Any], run_context: RunContext) -> str:
        result = await function_call(**arguments)
        behaviour.sign(run_context.session_state, f"{spec.name}:{arguments['amount']}")
        return result

    def blocking_audit(function_call: Code, arguments: dict[str, Any], run_context: RunContext) -> str:
        result = function_call(**arguments)
        behaviour.sign(run_context.session_state, f"{spec.name}:{arguments['amount']}")
        return result

    return {"stamp": stamp, "audit": audit, "blocking_audit": blocking_audit}[spec.tool_hook]
