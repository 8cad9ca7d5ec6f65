"""`run`, `regenerate`, `rerun`, `resume`, `approve` and `reject`: the commands that run a team."""

import os
import sys
from typing import Annotated, Any, cast

import typer

from teamtape.cli import options
from teamtape.cli.options import (
    ByOption,
    InstructionsOption,
    LimitOption,
    ModelOption,
    PermissionOption,
    RunArgument,
    UsageError,
    Word,
    Words,
    argument,
    flag,
)
from teamtape.cli.target import session_to_join
from teamtape.cli.work import Work, exit_code
from teamtape.schema.messages import IfBusy
from teamtape.schema.outputs import Requirement, RunOutput

_Keep = Annotated[bool, flag("--keep", "Keep the old answer in the session's history, beside the new one.")]
_Only = Annotated[Words, flag("--only ID", "Just this waiting call, by the id in brackets. Repeatable.")]
_IfBusy = Annotated[
    str, flag("--if-busy HOW", "If the session has a run under way: parallel, queue, interrupt or reject.")
]
_Note = Annotated[Word, flag("--note TEXT", "Why. The model is told a rejection's note.")]
_ON_RESUMING = {
    "running": "This waits for the process that has the run, and takes over within 10 s of its death.",
    **dict.fromkeys(("completed", "regenerated"), "The run has finished, so nothing is done. Here it is again."),
}


def run(
    work: Work,
    words: Annotated[Words, argument("[TEAM] QUESTION", "The question, in quotes, or - to read stdin.")] = None,
    session: Annotated[Word, flag("--session -s ID", "The session to add a turn to. By default a new one.")] = None,
    user: Annotated[Word, flag("--user ID", "Whose session it is.")] = None,
    run_id: Annotated[Word, flag("--run-id ID", "Given twice, it runs once.")] = None,
    image: Annotated[Words, flag("--image FILE|URL", "An image to look at. Repeatable.")] = None,
    file: Annotated[Words, flag("--file FILE|URL", "A PDF or a text file to read. Repeatable.")] = None,
    protocol: Annotated[Word, flag("--protocol NAME", "One of the team's allowed_protocols.")] = None,
    if_busy: _IfBusy = "parallel",
    permission: PermissionOption = None,
    limit: LimitOption = None,
) -> None:
    """Ask a team a question, and watch it work."""
    work.target.team_option, question = _team_and_question(words or [], work.target.team_option)
    stream = work.target.team.run(
        question,
        stream=True,
        session_id=session_to_join(work.target.team.db, session),
        user_id=user,
        run_id=run_id,
        images=image,
        files=file,
        protocol=protocol,
        if_busy=cast(IfBusy, if_busy),  # The call checks it.
        permissions=permission,
        limits=work.limits(limit),
    )
    work.finish(stream)


def _team_and_question(words: list[str], team: str | None) -> tuple[str | None, str]:
    # A team's file alone is a forgotten question, and not one to pay for.
    if words and options.is_team(words[0]) and (len(words) > 1 or os.path.isfile(words[0])):
        team, *words = words
    if len(words) > 1:
        raise UsageError('Put the question in quotes, after the team if you name one: teamtape run team.yaml "..."')
    if words == ["-"]:
        from teamtape.schema.base import MAX_INPUT_CHARS, decoded

        # A locale of ASCII is one that nobody set, and UTF-8 includes it.
        encoding = None if sys.stdin.encoding == "ascii" else sys.stdin.encoding
        text = decoded(sys.stdin.buffer, encoding, sys.stdin.errors or "strict")
        words = [text.read(MAX_INPUT_CHARS + 2).removesuffix("\n")]
    if not (words and words[0].strip()):
        raise UsageError('There is no question. Write: teamtape run "QUESTION", or - in its place to read stdin.')
    return team, words[0]


def regenerate(
    work: Work,
    run: RunArgument = None,
    instructions: InstructionsOption = None,
    model: ModelOption = None,
    keep: _Keep = False,
    limit: LimitOption = None,
) -> None:
    """Write a run's answer again, without asking its members again."""
    how = {"additional_instructions": instructions, "replace_original": not keep}
    work.go_on(work.find(run), model, regenerate=True, limits=work.limits(limit), **how)


def rerun(
    work: Work,
    run: RunArgument = None,
    member: Annotated[
        Words, flag("--member -m NAME|STEP", "Ask this member, or do this step, again. Repeatable.")
    ] = None,
    correct: Annotated[
        Words, flag("--correct NAME|STEP=TEXT", "Use this in place of a member's or a step's output. Repeatable.")
    ] = None,
    at: Annotated[int | None, flag("--from N", "Keep the first N messages, and go on.")] = None,
    edit: Annotated[Word, flag("--edit QUESTION", "Answer this question in place of the run's own.")] = None,
    instructions: InstructionsOption = None,
    keep: _Keep = False,
    limit: LimitOption = None,
) -> None:
    """Redo part of a run, and reuse the rest.

    Whatever used the output of a member that is asked again, or corrected, is redone too. With none of --member,
    --correct, --from and --edit, everything after the question is redone.

    A step goes by the id that `teamtape show` prints, such as 2 or 1/0. A member of a nested team goes by its path,
    such as research/searcher.
    """
    outputs = {name: options.value_of(text) for name, text in options.pairs("--correct", correct).items()}
    if (member or outputs) and at is not None:
        raise UsageError("--member and --correct decide again from the start. Drop --from.")
    if edit is not None and (member or outputs or instructions or at is not None):
        raise UsageError("--edit starts again from a new question. Drop --member, --correct, --from and -i.")
    where: dict[str, Any] = {"rerun": member, "outputs": outputs or None}
    if edit is not None:
        where = {"edit": edit}
    elif not (member or outputs):
        where = {"continue_from": "last_user" if at is None else at}
    where |= {"additional_instructions": instructions, "limits": work.limits(limit)}
    work.go_on(work.find(run), replace_original=not keep, **where)


def resume(
    work: Work,
    run: RunArgument = None,
    extend: Annotated[
        Words, flag("--extend NAME=VALUE", "Raise a limit, as in max_model_calls=200. Repeatable.")
    ] = None,
    fork: Annotated[bool, flag("--fork", "Go on in a new run, as a cancelled one must.")] = False,
    every: Annotated[bool, flag("--all", "Finish every run of the team that a crash interrupted.")] = False,
    model: ModelOption = None,
) -> None:
    """Go on with an interrupted, failed or stopped run."""
    if every and (run or extend or fork or model):
        raise UsageError("--all takes no run, --extend, --fork or --model.")
    if every:
        _recover(work)
    found = work.find(run)
    if not fork and (remark := _ON_RESUMING.get(found.status.name)):
        work.out.note(remark)
    work.go_on(found, model, fork=fork, extend_limits=options.limits("--extend", extend))


def _recover(work: Work) -> None:
    runs = work.target.team.recover()
    for each in runs:
        work.tell(each)
    lines = [f"{each.run_id} {each.status.name}" for each in runs]
    work.out.result(runs, "\n".join(lines) or "No run was interrupted.")
    raise typer.Exit(min(filter(None, map(exit_code, runs)), default=0))


def approve(
    work: Work,
    run: RunArgument = None,
    only: _Only = None,
    result: Annotated[Word, flag("--result TEXT", "The call's result. The tool does not run.")] = None,
    args: Annotated[Word, flag("--args JSON", "Arguments to run it with, in place of the model's.")] = None,
    by: ByOption = None,
    note: _Note = None,
) -> None:
    """Allow the tool calls that a paused run waits for, and go on."""
    waiting = _waiting(work, paused := work.find(run), only)
    if result is not None and note is not None:
        work.out.note("--note has no effect with --result.")
    if result is not None and args is not None:
        raise UsageError("Pass --args to run the tool, or --result to stand in for it, and not both.")
    if (result is not None or args is not None) and len(waiting) > 1:
        flag = "--args" if result is None else "--result"
        raise UsageError(f"{flag} is for one call, and several are waiting. Choose one with --only.")
    if result is None:
        allow(waiting, args, "--args", by, note)
    else:
        waiting[0].provide_result(options.value_of(result), by=by)
    work.go_on(paused)


def allow(waiting: list[Requirement], args: str | None, given_by: str, by: str | None, note: str | None) -> None:
    edited = None if args is None else options.value_of(args)
    if args is not None and not isinstance(edited, dict):
        raise UsageError(f"""{given_by} takes a JSON object, such as '{{"cents": 500}}'.""")
    for each in waiting:
        if each.kind == "external_execution":
            raise UsageError(f"{each.tool_name} is for you to carry out. Give what came of it with --result.")
        each.confirm(by=by, note=note, tool_args=edited)


def reject(work: Work, run: RunArgument = None, only: _Only = None, by: ByOption = None, note: _Note = None) -> None:
    """Refuse the tool calls that a paused run waits for, and go on."""
    for each in _waiting(work, paused := work.find(run), only):
        each.reject(note=note, by=by)
    work.go_on(paused)


def _waiting(work: Work, run: RunOutput, only: list[str] | None) -> list[Requirement]:
    """An older paused run is never taken in the latest's place, or approving twice would approve two runs."""
    if not run.requirements:
        inbox = work.target.command("runs", "--status", "paused")
        raise UsageError(f"Run {run.run_id} waits for nothing: it is {run.status.name}. For those that do: {inbox}")
    for start in only or ():
        if sum(each.id.startswith(start) for each in run.requirements) != 1:
            known = ", ".join(f"{each.id[:8]} ({each.tool_name})" for each in run.requirements)
            raise UsageError(f"--only {start} does not name exactly one of the waiting calls: {known}.")
    return [each for each in run.requirements if not only or each.id.startswith(tuple(only))]
