"""`chat`: a conversation with a team, one line at a time."""

import sys
import uuid
from collections.abc import Iterable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from rich.text import Text

from teamtape.cli import options
from teamtape.cli.options import ByOption, LimitOption, PermissionOption, UsageError, Word, argument, flag
from teamtape.cli.output import short
from teamtape.cli.run import allow
from teamtape.cli.target import session_to_join
from teamtape.cli.work import Work, exit_code
from teamtape.schema.errors import TeamtapeError, nearest
from teamtape.schema.live import RunEvent
from teamtape.schema.outputs import Requirement, RunOutput
from teamtape.team.printing import outcome_lines, waiting_lines
from teamtape.terminal import columns, one_line

_COMMANDS = {
    "/regenerate": ("[HOW]", "write the last answer again"),
    "/edit": ("QUESTION", "replace the last question"),
    "/approve": ("[JSON]", "allow the calls that are waiting, or one with other arguments"),
    "/reject": ("[WHY]", "refuse them"),
    "/result": ("TEXT", "give a waiting call's result yourself"),
    "/cancel": ("", "give up a paused run"),
    "/help": ("", "show this list. To start a message with /, write //"),
    "/quit": ("", "leave, as Ctrl-D does. Ctrl-C cancels the answer under way"),
}


def chat(
    work: Work,
    team_name: Annotated[Word, argument("[TEAM]", "A team's file, or module:name.")] = None,
    session: Annotated[Word, flag("--session -s ID", "The session to go on with. By default a new one.")] = None,
    user: Annotated[Word, flag("--user ID", "Whose session it is.")] = None,
    by: ByOption = None,
    permission: PermissionOption = None,
    limit: LimitOption = None,
) -> None:
    """Talk with a team. /help lists the commands to regenerate, edit and approve."""
    work.target.team_option = team_name or work.target.team_option
    team = work.target.team
    if not team.add_history_to_context:
        team.add_history_to_context = True
        work.out.note("add_history_to_context is turned on for this chat.")
    session_id = session_to_join(team.db, session) or team.session_id or str(uuid.uuid4())
    talk = _Chat(work, session_id, user or team.user_id, by, permission, work.limits(limit))
    talk.greet()
    while (line := _read_line()) is not None and line != "/quit":
        try:
            talk.take(line)
        except KeyboardInterrupt:
            work.out.note("Cancelled.")
            talk.last = talk.stored_last()
        except (TeamtapeError, ValueError) as error:
            work.out.note(f"Error: {error}")
    if work.out.as_json:
        work.out.json(talk.runs)
    if talk.last:
        work.out.note(Text(f"To go on: {work.target.command('chat', '--session', short(session_id))}", "dim"))


def _read_line() -> str | None:
    """None once the user leaves."""
    try:
        if not (sys.stdin.isatty() and sys.__stdout__ and sys.__stdout__.isatty()):
            print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
            return input().strip()
        with suppress(ImportError):
            import readline  # noqa: F401  It gives input() line editing, but only on the real stdout.
        with redirect_stdout(sys.__stdout__):
            return input("> ").strip()
    except (EOFError, KeyboardInterrupt):
        return None


@dataclass
class _Chat:
    work: Work
    session_id: str
    user_id: str | None
    by: str | None
    permissions: list[str] | None
    limits: dict[str, Any]
    last: RunOutput | None = None
    runs: list[RunOutput] = field(default_factory=list)
    """Kept only for --json."""

    def stored_last(self) -> RunOutput | None:
        db = self.work.target.team.db
        with suppress(LookupError):
            return next((turn.current for turn in db.get_turns(self.session_id, user_id=self.user_id, offset=-1)), None)
        return None

    def greet(self) -> None:
        out, self.last = self.work.out, self.stored_last()
        out.note(f"Chatting with {one_line(self.work.target.team.name)}. /help lists the commands.")
        if self.last:
            out.note(f"Last question: {one_line(self.last.input, 300)}")
            if self.last.content is not None:
                out.note(f"Last answer: {one_line(self.last.content, 300)}")
            for line in waiting_lines(self.last):
                out.note(line)

    def take(self, line: str) -> None:
        if line.startswith("/") and not line.startswith("//"):
            name, *rest = line.split(maxsplit=1)
            self._command(name, "".join(rest))
        elif line:
            self._say(line.removeprefix("/"))

    def _say(self, text: str) -> None:
        team = self.work.target.team
        if self.last and self.last.is_paused and team.send(self.last.run_id, text, user_id=self.user_id):
            return self.work.out.note("The paused run will see that once you /approve or /reject. /cancel gives it up.")
        ids: dict[str, Any] = {"session_id": self.session_id, "user_id": self.user_id}
        return self._show(team.run(text, stream=True, permissions=self.permissions, limits=self.limits, **ids))

    def _command(self, name: str, text: str) -> None:
        if name not in _COMMANDS:
            raise UsageError(f"There is no command {name}. {nearest(name, _COMMANDS)}")
        takes = _COMMANDS[name][0]
        if (text and not takes) or (not text and takes[:1].isalpha()):
            raise UsageError(f"Write: {name} {takes}".strip())
        match name:
            case "/regenerate":
                self._go_on(regenerate=True, additional_instructions=text or None, limits=self.limits)
            case "/edit":
                self._go_on(edit=text, limits=self.limits)
            case "/approve" | "/result":
                self._go_on(requirements=self._allowed(name, text))
            case "/reject":
                self._go_on(requirements=[each.reject(text or None, self.by) for each in self._waiting()])
            case "/cancel":
                was_open = self.work.target.team.cancel_run(self._run().run_id, user_id=self.user_id)
                self.work.out.note("Cancelled." if was_open else "The last run had already ended.")
                self.last = self.stored_last()
            case _:
                rows = [(f"{name} {takes}", does) for name, (takes, does) in _COMMANDS.items()]
                self.work.out.note("\n".join(columns(rows)))

    def _allowed(self, name: str, text: str) -> list[Requirement]:
        """Results are given one call at a time, in the order shown."""
        waiting = self._waiting()
        if name == "/result":
            first = next((each for each in waiting if each.kind == "external_execution"), waiting[0])
            return [first.provide_result(options.value_of(text), by=self.by)]
        if not (calls := [each for each in waiting if each.kind != "external_execution"]):
            raise UsageError(f"{waiting[0].tool_name} is for you to carry out. Give what came of it with /result.")
        if text and len(calls) > 1:
            raise UsageError("Other arguments are for one call, and several are waiting.")
        allow(calls, text or None, "/approve", self.by, None)
        return calls

    def _run(self) -> RunOutput:
        if self.last is None:
            raise UsageError("Ask a question first.")
        return self.last

    def _waiting(self) -> list[Requirement]:
        """Copies, so that a decision which is refused is not sent again with the next one."""
        if not (waiting := self._run().requirements):
            raise UsageError("No call is waiting.")
        return [each.model_copy(deep=True) for each in waiting]

    def _go_on(self, **how: Any) -> None:
        self._show(self.work.target.team.continue_run(self._run(), stream=True, user_id=self.user_id, **how))

    def _show(self, stream: Iterable[RunEvent | RunOutput]) -> None:
        out = self.work.out
        self.last = run = self.work.watch(stream)
        if out.as_json:
            self.runs.append(run)
        elif run.content is not None:
            out.text(run.content)
        for line in outcome_lines(run) if exit_code(run) or not out.quiet else ():
            out.note(line)
        if run.requirements:
            out.note(Text("Next: /approve, /reject or /result", "dim"))
