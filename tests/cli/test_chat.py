"""`chat`, and the flags that edit, send and fork."""

import io
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import wait_until
from teamtape import SqliteDb

DESK = """
import asyncio, pathlib
from teamtape import Agent, Model, tool
from teamtape.testing import ScriptedModel, call

@tool(requires_confirmation=True)
def refund(cents: int) -> str:
    return f"Refunded {cents}."

@tool(external_execution=True)
def phone() -> str: ...

def reply(request):
    asked = [message.content for message in request.messages if message.role == "user"]
    results = [message.content for message in request.messages if message.role == "tool"]
    if asked[-1] in ("refund", "phone") and request.messages[-1].role == "user":
        return call("refund", cents=900) if asked[-1] == "refund" else call("phone")
    return " | ".join(asked + results)

class Slow(Model):
    id = "slow"

    async def respond(self, request, on_text=None):
        if request.messages[-1].content == "slowly":
            on_text("Half of it")
            await asyncio.Event().wait()
        return await ScriptedModel(["All of it."]).respond(request, on_text)

agent = Agent(name="desk", model=ScriptedModel(reply), tools=[refund, phone])
writer = Agent(name="writer", model=Slow())
"""


@pytest.fixture
def chat(teamtape, monkeypatch):
    Path("chat_desk.py").write_text(DESK)
    monkeypatch.setenv("TEAMTAPE_TEAM", "chat_desk:agent")

    def talk(*lines, flags=()):
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        return teamtape("chat", *flags)

    return talk


def test_a_chat_remembers_regenerates_edits_and_goes_on_later(chat):
    said = chat("one", "", "two", "/regenerate shorter", "/edit three", "//four", "/quit", "five", flags=["-s", "s"])
    first, second, again, edited, last = said.out.splitlines()
    assert (first, second, edited, last) == ("one", "one | two", "one | three", "one | three | /four")
    assert again.startswith("one | two | ") and "shorter" in again
    later = chat("/edit six", flags=["-s", "s"])
    assert later.out == "one | three | six\n" and "Last question: /four" in later.err


@pytest.mark.parametrize(
    ("lines", "ending"),
    [
        (["refund", "/approve"], "Refunded 900."),
        (["refund", '/approve {"cents": "many"}', '/approve {"cents": 5}'], "Refunded 5."),
        (["refund", "/reject Too much."], "Too much."),
        (["refund", "Be quick.", "/approve"], "Be quick."),
        (["refund", "/cancel", "Bye."], "Bye."),
        (["phone", "/approve", "/result Engaged."], "Engaged."),
    ],
)
def test_a_paused_run_is_settled(chat, lines, ending):
    said = chat(*lines)
    assert ending in said.out and said.err.count("completed: ") == 1 and " waits for " in said.err


def test_a_wrong_command_is_explained_and_the_chat_goes_on(chat):
    said = chat("/regenerate", "/edit", "/aprove", "\x1b[2Jhi", "/approve", "/help", flags=["--json"])
    for text in ("Ask a question first.", "Write: /edit QUESTION", "Did you mean '/approve'?", "No call is waiting."):
        assert text in said.err
    assert [run["content"] for run in said.json] == ["\x1b[2Jhi"] and "\x1b" not in said.out + said.err


@pytest.mark.slow
@pytest.mark.parametrize("inline", ["1", "0"])
def test_in_a_terminal_it_streams_and_ctrl_c_cancels_only_the_answer(chat, teamtape, inline):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    shown = bytearray()

    def sees(text):
        with open(ours, "rb", buffering=0, closefd=False) as screen:
            shown.extend(screen.read() or b"")
        return text in shown

    command = [sys.executable, "-m", "teamtape.cli", "chat", "chat_desk:writer"]
    environment = os.environ | {"TERM": "xterm", "TEAMTAPE_INLINE": inline}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            os.write(ours, b"slowly\n")
            wait_until(lambda: sees(b"Half of it"))
            process.send_signal(signal.SIGINT)
            wait_until(lambda: sees(b"Cancelled."))
            os.write(ours, b"/edit quickly\n/quit\n")
            wait_until(lambda: sees(b"To go on:"))
            assert process.wait() == 0 and b"All of it." in shown
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert [run["status"] for run in teamtape("runs", "--json").json] == ["COMPLETED", "CANCELLED"]


def test_edit_send_and_fork(chat, teamtape):
    chat("one", "two", flags=["-s", "s"])
    edited = teamtape("rerun", "--edit", "three", "--json").json
    assert (edited["input"], edited["turn"]) == ("three", 2)
    assert "Drop --member" in teamtape("rerun", "--edit", "x", "--from", "2", code=2).err
    assert teamtape("fork", "--before", edited["run_id"][:8], "--name", "t").out == "t\n"
    assert chat("four", flags=["-s", "t"]).out == "one | four\n"
    assert "nothing was sent" in teamtape("send", "Late.", code=1).out
    teamtape("run", "refund", code=3)
    assert teamtape("send", "Be quick.", "--json").json["sent"]
    assert "Be quick." in teamtape("approve").out


@pytest.mark.slow
def test_if_busy(chat, teamtape):
    command = [sys.executable, "-m", "teamtape.cli", "run", "chat_desk:writer", "slowly", "-s", "s"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(SqliteDb("teamtape.db").get_runs)
            teamtape("run", "chat_desk:writer", "now", "-s", "s", "--if-busy", "reject", code=1)
            assert teamtape("run", "chat_desk:writer", "now", "-s", "s", "--if-busy", "interrupt").out == "All of it.\n"
            assert process.wait() == 5
        finally:
            process.kill()
    assert "interrupt" in teamtape("run", "now", "--if-busy", "wait", code=2).err
