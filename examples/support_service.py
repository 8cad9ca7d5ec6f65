"""A support desk over HTTP: refunds wait in an approval inbox, and each user reaches only their own sessions.

    pip install fastapi uvicorn
    python examples/support_service.py --port 8000
    curl localhost:8000/sessions/s1/messages -H 'Authorization: Bearer token-1' --json '{"text": "Refund order 7"}'

A scripted model plays the team, and the tokens are fixed. Put a real model and real sign-in in their places.
"""

import argparse
import contextlib
import functools
import queue
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel

import teamtape
from teamtape import Agent, Resource, RunContext, RunOutput, RunStatus, SqliteDb, Team, tool
from teamtape.testing import ScriptedModel, call

USERS = {"token-1": "customer-1", "token-2": "customer-2", "token-ops": "ops"}
SHOP = """
    CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, customer TEXT, cents INTEGER);
    CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id INTEGER UNIQUE, cents INTEGER);
    INSERT OR IGNORE INTO orders VALUES (7, 'customer-1', 2500), (8, 'customer-2', 900);
"""


class Pool:
    def __init__(self, connections: list[sqlite3.Connection]) -> None:
        self._free: queue.SimpleQueue[sqlite3.Connection] = queue.SimpleQueue()
        for connection in connections:
            self._free.put(connection)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        connection = self._free.get()
        try:
            with connection:
                yield connection
        finally:
            self._free.put(connection)


@contextlib.contextmanager
def open_pool(path: Path) -> Iterator[Pool]:
    """Connections cannot be pickled, so each actor that needs them opens its own, once."""
    connections = [sqlite3.connect(path, check_same_thread=False) for _ in range(4)]
    connections[0].executescript(SHOP)
    try:
        yield Pool(connections)
    finally:
        for connection in connections:
            connection.close()


@tool(requires_confirmation=True, permission="payments", idempotent=True)
def refund(order: int, run_context: RunContext) -> str:
    """Refund one of the customer's orders in full."""
    key = run_context.idempotency_key
    with run_context.dependencies["shop"].transaction() as shop:
        # The user comes from the run, never from the model.
        found = shop.execute("SELECT cents FROM orders WHERE id = ? AND customer = ?", (order, run_context.user_id))
        if (row := found.fetchone()) is None:
            return f"You have no order {order}."
        # The key makes a second attempt at this very call harmless.
        shop.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", (key, order, row[0]))
        [paid_by] = shop.execute("SELECT key FROM refunds WHERE order_id = ?", (order,)).fetchone()
    return (
        f"Order {order} is refunded: {row[0] / 100:.2f}." if paid_by == key else f"Order {order} was refunded before."
    )


def script(request):
    last = request.messages[-1]
    results = [message.content for message in request.messages if message.role == "tool"]
    if last.role == "tool" or request.tool_choice == "none":
        return results[-1] if last.role == "tool" else f"{results[-1]} ({last.content})"
    if request.tools[0].name == "delegate_task_to_member":
        return call("delegate_task_to_member", member_id="billing", task=last.content)
    order = re.search(r"\d+", last.content)
    return call("refund", order=int(order[0])) if order else "Which order do you mean?"


class Text(BaseModel):
    text: str


class Ruling(BaseModel):
    requirement_id: str
    approve: bool
    note: str | None = None


def signed_in(authorization: Annotated[str, Header()] = "") -> str:
    if user := USERS.get(authorization.removeprefix("Bearer ")):
        return user
    raise HTTPException(401, "Sign in first.")


def staff(user: Annotated[str, Depends(signed_in)]) -> str:
    if user != "ops":
        raise HTTPException(403, "Only staff may do this.")
    return user


User = Annotated[str, Depends(signed_in)]
Staff = Annotated[str, Depends(staff)]


def shown(run: RunOutput) -> dict[str, object]:
    return {"run_id": run.run_id, "status": run.status.name, "answer": run.content}


def make_app(folder: Path) -> FastAPI:
    folder.mkdir(parents=True, exist_ok=True)
    team = Team(
        name="support",
        model=ScriptedModel(script),
        members=[Agent(name="billing", role="Handles refunds.", tools=[refund])],
        dependencies={"shop": Resource(functools.partial(open_pool, folder.resolve() / "shop.db"))},
        add_history_to_context=True,
        db=SqliteDb(folder / "tape.db"),
    )

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI):
        await team.arecover()  # Finish whatever the last process left under way.
        yield

    app = FastAPI(lifespan=lifespan)

    def refuse(status: int, request: Request, error: Exception) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, status)

    for kind, status in {
        teamtape.RunNotFoundError: 404,
        teamtape.SessionNotFoundError: 404,
        teamtape.RunNotContinuableError: 409,
        teamtape.OverloadedError: 503,
        ValueError: 400,
    }.items():
        app.add_exception_handler(kind, functools.partial(refuse, status))

    @app.post("/sessions/{session_id}/messages")
    async def ask(session_id: str, message: Text, user: User):
        return shown(await team.arun(message.text, session_id=session_id, user_id=user, permissions={"payments"}))

    @app.get("/sessions/{session_id}")
    async def conversation(session_id: str, user: User):
        if not (turns := await team.db.aget_turns(session_id, user_id=user)):
            raise HTTPException(404, f"There is no session {session_id!r}.")
        return [{"question": turn.input, **shown(turn.current)} for turn in turns]

    @app.post("/runs/{run_id}/regenerate")
    async def regenerate(run_id: str, steering: Text, user: User):
        return shown(await team.acontinue_run(run_id=run_id, user_id=user, regenerate=True, input=steering.text))

    @app.get("/inbox")
    async def inbox(by: Staff):
        return [
            {
                "run_id": run.run_id,
                "user": run.user_id,
                "requirement_id": need.id,
                "call": need.tool_name,
                **need.tool_args,
            }
            for run in await team.db.aget_runs(status=RunStatus.paused)
            for need in run.requirements
        ]

    @app.post("/inbox/{run_id}")
    async def settle(run_id: str, ruling: Ruling, by: Staff):
        run = await team.aget_run_output(run_id)
        need = next((each for each in (run.requirements if run else ()) if each.id == ruling.requirement_id), None)
        if need is None:
            raise HTTPException(404, "Nothing like that is waiting.")
        (need.confirm if ruling.approve else need.reject)(by=by, note=ruling.note)
        return shown(await team.acontinue_run(run))

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A support desk over HTTP.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--folder", type=Path, default=Path("tmp/support"))
    options = parser.parse_args()
    uvicorn.run(make_app(options.folder), host="127.0.0.1", port=options.port)
