"""Carrying out the calls of a team or an agent. All of it runs on the home loop."""

import asyncio
import secrets
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing, suppress
from typing import Any

from teamtape.core.edits import with_edits
from teamtape.core.ids import parent_id, split_id
from teamtape.core.narrator import Narrator
from teamtape.core.replay import ReplayedRuns
from teamtape.core.report import output_of
from teamtape.core.structured import OutputSchema
from teamtape.core.transcript import preamble
from teamtape.engine.spec import SpecTree
from teamtape.mail.sender import Acceptance
from teamtape.models.base import Model
from teamtape.schema.errors import Advice, ConfigurationError, RunNotContinuableError, check_type, logger, nearest
from teamtape.schema.events import RunStatus
from teamtape.schema.messages import Branch, Command, Notify, Regenerate, Resume, Start
from teamtape.schema.outputs import RunOutput, TeamRunOutput, edits_of
from teamtape.stores.db import find_running, location_of, replay_run
from teamtape.stores.reading import no_run
from teamtape.team import commands
from teamtape.team.check import unused_arguments, unused_inline, unused_options
from teamtape.team.commands import with_checked_edits
from teamtape.team.connection import current_client, using
from teamtape.team.listening import detach
from teamtape.team.options import Configured, Member, is_team, member_name
from teamtape.team.specs import check_prices, current_spec_tree
from teamtape.team.watching import follow
from teamtape.terminal import safe
from teamtape.tools.downloads import fetched
from teamtape_actors.client import Call

OBSERVERS: list[Callable[[ReplayedRuns, str], None]] = []
"""Such as the tracer. When a call returns, each is given the tape and the call's id, in the caller's context."""

IN_OUTPUT = {"in_output": True}
"""Marks a warning that the command line gives in words of its own, from the output."""

_RECOVERED_AT_ONCE = 10_000
_reviewed: weakref.WeakSet[SpecTree] = weakref.WeakSet()
_reviewed_inline: weakref.WeakSet[SpecTree] = weakref.WeakSet()


def spec_tree(top: Configured, protocol: str | None = None, retry_unknown: bool = False) -> SpecTree:
    tree = current_spec_tree(top, protocol, allowed_protocol(top, protocol), retry_unknown)
    _warn_once(_reviewed, tree, unused_options(top, tree))
    return tree


def _warn_once(reviewed: weakref.WeakSet[SpecTree], tree: SpecTree, warnings: Iterable[str]) -> None:
    if tree not in reviewed:
        reviewed.add(tree)
        for warning in warnings:
            logger.warning("%s", warning)


def allowed_protocol(top: Configured, protocol: str | None) -> Any:
    if protocol is None:
        return None
    allowed = top.allowed_protocols if is_team(top) else {}
    for name, chosen in allowed.items():
        if isinstance(protocol, str) and name.lower() == protocol.lower():
            return chosen
    raise ValueError(
        f"protocol={protocol!r} is not in the allowed_protocols of {top.name}. {nearest(str(protocol), allowed)}"
    )


def prepare(top: Configured, command: Command, tree: SpecTree, dependencies: Any, model: Model | None = None) -> Call:
    is_capped = command.limits.get("max_cost") is not None or "max_cost" in command.batch_limits
    if is_capped or (model and top.limits.max_cost is not None):
        check_prices(tree, model)
    names = tuple(name for name in dependencies or () if isinstance(name, str))
    command = command.model_copy(update={"call_id": secrets.token_hex(6), "dependencies": names})
    call = Call(tree=tree, db=location_of(top.db), command=command, dependencies=dependencies or {})
    call.model = model.resolved() if model else None
    if isinstance(command, Regenerate):
        if not (model or tree.spec.model):
            raise ConfigurationError(
                f"{top.name} has no model to write the answer again.", advice=Advice("Pass model=.", "Pass --model.")
            )
        roster = tree.spec.roster
        call.only = frozenset([roster.reviewer] if roster.reviewer and roster.require_approval else [])
    return call


async def starting(top: Configured, command: Start, options: commands.RunOptions, given: object = None) -> Call:
    tree = spec_tree(top, command.protocol)
    if tree.spec.input_schema:
        command = command.model_copy(update={"input": commands.checked_input(tree.spec, command.input, given)})
    if command.files:
        command = command.model_copy(update={"files": await fetched(command.files)})
    return prepare(top, command, tree, options.get("dependencies"))


async def continuing(top: Configured, run: RunOutput | None, options: commands.ContinueOptions) -> Call:
    if run is None and (team_run := await _unfinished_team_run(top, options)):
        options = options | {"run_id": team_run}
    run_id, session_id = commands.source_of(run, options)
    command = commands.continue_command(run, run_id, session_id or "", options)
    if isinstance(command, Branch) and command.at == 1 and command.message is not None:
        # Only the system message is kept, so the input is the question.
        source = (await read_run(top, run_id, session_id, command.user_id)).top
        if [message.role for message in preamble(source)] == ["system", "user"]:
            options = options | {"continue_from": "end", "input": None, "edit": options["input"]}
            command = commands.continue_command(run, run_id, session_id or "", options)
    protocol, resolutions = None, command.resolutions if isinstance(command, Resume) else {}
    if session_id is None or resolutions or (is_team(top) and top.allowed_protocols):
        replay = await read_run(top, run_id, session_id, command.user_id)
        command = command.model_copy(update={"session_id": replay.snapshot.session_id})
        protocol = _protocol_of(top, replay)
        if resolutions:
            checked = with_checked_edits(resolutions, replay, spec_tree(top, protocol))
            command = command.model_copy(update={"resolutions": checked})
    tree = spec_tree(top, protocol)
    if isinstance(command, Branch) and command.follow_up:
        given = options.get("edit" if command.at == "edit" else "input")
        command = command.model_copy(
            update={"follow_up": (commands.checked_input(tree.spec, *command.follow_up, given),)}
        )
    return prepare(top, command, tree, options.get("dependencies"), options.get("model"))


async def _unfinished_team_run(top: Configured, options: commands.ContinueOptions) -> str | None:
    """A session that was cut off mostly ends in a member's run, and going on with that is going on with its team's."""
    run_id = options.get("run_id")
    if not (isinstance(run_id, str) and parent_id(run_id)) or commands.is_fork(options):
        return None
    replay = await read_run(top, split_id(run_id)[0], options.get("session_id"), options.get("user_id"))
    return replay.top.run_id if replay.find(run_id) and replay.top.status is not RunStatus.completed else None


def _protocol_of(top: Configured, replay: ReplayedRuns) -> str | None:
    name = replay.top.started.turn.protocol if replay.top.started.turn else None
    try:
        allowed_protocol(top, name)
    except ValueError:
        raise RunNotContinuableError(
            f"Run {replay.top.run_id} used the protocol {name!r}, which is no longer in allowed_protocols."
        ) from None
    return name


async def read_run(top: Configured, run_id: str, session_id: str | None, user_id: str | None) -> ReplayedRuns:
    if replay := await replay_run(top.db, run_id, session_id, user_id):
        return replay
    raise no_run(run_id, session_id)


async def carry_out(top: Configured, call: Call, listener: Notify | None = None, warn: bool = True) -> Any:
    """The run's output, or None if it was left to a living owner."""
    if listener:
        call.stream, call.listener = True, listener
    client = await current_client()
    if client.settings.inline:
        _warn_once(_reviewed_inline, call.tree, unused_inline(call.tree))
    with using(call.db):
        if (snapshot := await client.carry_out(call)) is None:
            return None
    replay = ReplayedRuns(snapshot)
    for observer in OBSERVERS:
        try:
            observer(replay, call.command.call_id)
        except Exception:
            logger.exception("An observer failed. The run is not affected.")
    output = typed(top, output_of(replay))
    log_warnings(output, output.warnings)
    if warn:
        limits, granted = call.tree.spec.limits.caps(), replay.top.terms.permissions
        log_warnings(output, unused_arguments(call.command, limits, output, granted))
        _warn_of_failures(output)
    return output


async def warm_up(top: Configured) -> None:
    """Start its actors now, and raise whatever would keep any run from starting."""
    tree = spec_tree(top)
    await (await current_client()).warm_up(tree, location_of(top.db))


async def submit(top: Configured, call: Call) -> Any:
    call.command = call.command.model_copy(update={"acknowledge": True})
    call.listener, call.cancel_if_left = (acceptance := Acceptance()), False
    await acceptance.wait(running := detach(carry_out(top, call)))
    if running.done():
        return running.result()
    return typed(top, output_of(await read_run(top, call.command.run_id, call.command.session_id, None)))


async def watch(
    top: Configured, run_id: str, session_id: str | None, user_id: str | None, after: str | None
) -> AsyncGenerator[list[Any], None]:
    """Batches of events, the last of which ends with the output. The first comes at once, even if it is empty."""
    commands.check_top_run(run_id)
    check_type("after", after, str, "an event's cursor")
    narrator = Narrator(run_id, after)
    async with aclosing(follow(top.db, lambda: read_run(top, run_id, session_id, user_id), narrator)) as changes:
        async for events, last in changes:
            yield [*events, typed(top, output_of(last))] if last else events


async def recovering(top: Configured, run_id: str, session_id: str, dependencies: Any) -> Call:
    command, protocol = Resume(run_id=run_id, session_id=session_id, join=True, unless_alive=True), None
    if is_team(top) and top.allowed_protocols:
        protocol = _protocol_of(top, await read_run(top, run_id, session_id, None))
    call = prepare(top, command, spec_tree(top, protocol), dependencies)
    call.cancel_if_left = False
    return call


async def recover(top: Configured, dependencies: Any) -> list[Any]:
    async def one(run_id: str, session_id: str) -> Any:
        try:
            return await carry_out(top, await recovering(top, run_id, session_id, dependencies))
        except RunNotContinuableError as error:
            return error

    found = await find_running(top.db, top.name, _RECOVERED_AT_ONCE)
    # An evaluation's runs are left to it, since it has their dependencies and their budget.
    wanted = [(run.run_id, session.session_id or "") for session, run in reversed(found) if not run.batch]
    outcomes = await asyncio.gather(*(one(*ids) for ids in wanted))
    if refusals := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
        others = sum(isinstance(outcome, RunOutput) for outcome in outcomes)
        raise RunNotContinuableError(f"{refusals[0]} ({len(refusals)} cannot go on; {others} were recovered.)")
    return [outcome for outcome in outcomes if outcome]


def typed(member: Member | None, output: RunOutput) -> Any:
    """Structured answers become instances. One that no longer fits its schema stays plain JSON."""
    if isinstance(member, Configured) and member.output_schema is not None and output.content is not None:
        with suppress(Exception):
            instance = OutputSchema.of(member.output_schema).instance(output.content)
            output.content = with_edits(instance, edits_of(output))
    if is_team(member) and isinstance(output, TeamRunOutput):
        members = {member_name(each): each for each in member.members}
        for response in output.member_responses:
            typed(members.get(response.name), response)
    return output


def log_warnings(output: RunOutput, warnings: Iterable[str]) -> None:
    for warning in warnings:
        logger.warning("Run %s of %s: %s", output.run_id, output.name, safe(warning))


def _warn_of_failures(output: RunOutput) -> None:
    # Quoted, since the text may be a model's, and the log may be a terminal.
    if output.status in (RunStatus.error, RunStatus.stopped):
        message = "Run %s of %s ended with %s: %r"
        logger.warning(message, output.run_id, output.name, output.stop_reason, output.error, extra=IN_OUTPUT)
    elif isinstance(output, TeamRunOutput) and output.status is RunStatus.completed:
        for member in output.member_responses:
            if member.error is not None and member.parent_run_id == output.run_id:
                logger.warning("%s failed in run %s: %r", member.name, output.run_id, member.error, extra=IN_OUTPUT)
