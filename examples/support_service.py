"""A support desk over HTTP: refunds wait for staff, and each customer reaches only their own runs.

    python examples/support_service.py --port 8000
    curl localhost:8000/teams/support/runs -H 'Authorization: Bearer token-1' --json '{"input": "Refund order 7"}'
    curl 'localhost:8000/teams/support/runs?status=PAUSED' -H 'Authorization: Bearer token-ops'

A scripted model plays the team, and the tokens are fixed. Put a real model and real sign-in in their places.
"""

import argparse
import contextlib
import functools
import re
import sqlite3
from pathlib import Path

import uvicorn

from teamtape import Agent, Resource, RunContext, SqliteDb, Team, tool
from teamtape.server import Caller, create_app
from teamtape.testing import ScriptedModel, call

CALLERS = {
    "Bearer token-1": Caller(user_id="customer-1", permissions={"payments"}),
    "Bearer token-2": Caller(user_id="customer-2", permissions={"payments"}),
    "Bearer token-ops": Caller(name="ops", may_approve=True),  # Without a user_id, it reaches everybody's runs.
}
SHOP = """
    CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, customer TEXT, cents INTEGER);
    CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id INTEGER UNIQUE, cents INTEGER);
    INSERT OR IGNORE INTO orders VALUES (7, 'customer-1', 2500), (8, 'customer-2', 900);
"""


def open_shop(path: Path) -> contextlib.closing[sqlite3.Connection]:
    """Connections cannot be pickled, so each run that needs one opens its own."""
    connection = sqlite3.connect(path, check_same_thread=False)
    connection.executescript(SHOP)
    return contextlib.closing(connection)


@tool(requires_confirmation=True, permission="payments", idempotent=True)
def refund(order: int, run_context: RunContext) -> str:
    """Refund one of the customer's orders in full."""
    key = run_context.idempotency_key
    with run_context.dependencies["shop"] as shop:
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


def support_team(folder: Path) -> Team:
    folder.mkdir(parents=True, exist_ok=True)
    return Team(
        name="support",
        model=ScriptedModel(script),
        members=[Agent(name="billing", role="Handles refunds.", tools=[refund])],
        dependencies={"shop": Resource(functools.partial(open_shop, folder.resolve() / "shop.db"), scope="run")},
        add_history_to_context=True,
        db=SqliteDb(folder / "tape.db"),
    )


def authenticate(request) -> Caller | None:
    return CALLERS.get(request.headers.get("Authorization"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A support desk over HTTP.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--folder", type=Path, default=Path("tmp/support"))
    options = parser.parse_args()
    app = create_app([support_team(options.folder)], authenticate=authenticate)
    uvicorn.run(app, host="127.0.0.1", port=options.port)
