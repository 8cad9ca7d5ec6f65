"""Secrets stay off the tape, and masking changes nothing that the user's code is given."""

import urllib.parse

import pytest
from pydantic import SecretStr

from support import http_model
from teamtape import Agent, OutcomeUnknown, RunContext, Team, tool
from teamtape.testing import ScriptedModel, call

KEY, TOKEN = "sk-0123456789abcdef", "tok/0123+456789"


def stored(db):
    return b"".join(path.read_bytes() for path in db.db_file.parent.glob("tape.db*")).decode(errors="replace")


def test_invariant_10_masking_never_changes_what_a_tool_receives(runtime, server, db, ledger):
    @tool(requires_confirmation=True)
    def keep(text: str, run_context: RunContext) -> dict:
        run_context.session_state["kept"] = text
        return {"arguments": text}

    def use(run_context: RunContext) -> str:
        ledger.add(run_context.session_state["kept"])
        return "Used."

    server.script = [call("keep", text=f"Bearer {KEY}"), call("use"), "Done."]
    agent = Agent(model=http_model(server, api_key=KEY), tools=[keep, use], db=db)
    paused = agent.run("Go.")
    paused.requirements[0].confirm()
    done = agent.continue_run(paused)
    assert (ledger.entries(), done.tools[0].result) == ([f"Bearer {KEY}"], {"arguments": "Bearer [secret]"})
    assert KEY not in stored(db)

    paused = agent.run("Go.")
    paused.requirements[0].confirm()
    agent.model = http_model(server, api_key="sk-another-0123456789")
    assert "no longer has" in agent.continue_run(paused).tools[0].error


@pytest.mark.parametrize(
    ("dependency", "quoted"),
    [
        (TOKEN, TOKEN),
        (TOKEN, urllib.parse.quote_plus(TOKEN)),
        ({"auth": {"password": "hunter"}}, "hunter"),
        (SecretStr("plainword"), "plainword"),
        (f"Bearer {TOKEN}", TOKEN),
        ("postgresql://app:s3cr3t@db/main", "s3cr3t"),
    ],
)
def test_invariant_10_dependencies_are_masked_in_errors_and_ordinary_words_are_not(runtime, db, dependency, quoted):
    message = f"Refused {quoted} in production for Acme Support."

    def fetch(kind: str, run_context: RunContext) -> str:
        raise {"error": ValueError, "unknown": OutcomeUnknown}[kind](message)

    def member(brief, run_context):
        raise ValueError(message)

    dependencies = {"it": dependency, "stage": "production", "desk": "Acme Support"}
    model = ScriptedModel([[call("fetch", kind="error"), call("fetch", kind="unknown")]])
    run = Agent(model=model, tools=[fetch], db=db).run("Go.", dependencies=dependencies)
    failed = Team([member], protocol="sequential", dependencies=dependencies, db=db).run("Go.")
    for text in (run.tools[0].error, run.requirements[0].reason, failed.error):
        assert "Refused [secret] in production for Acme Support." in text
    assert quoted not in stored(db)
