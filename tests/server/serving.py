"""A real uvicorn, its users, and a client that reads server-sent events."""

import contextlib
import json
import socket
import sqlite3
import ssl
import threading
from typing import NamedTuple

import httpx2
import uvicorn

from support import wait_until
from teamtape import Agent, RunContext, tool
from teamtape.server import Caller
from teamtape.testing import ScriptedModel

CALLERS = {
    "ann": Caller(user_id="ann", permissions={"payments"}, dependencies={"till": "Ann's"}),
    "bob": Caller(user_id="bob"),
    "boss": Caller(user_id="ann", permissions={"payments"}, dependencies={"till": "Ann's"}, may_approve=True),
    "ops": Caller(name="ops", permissions={"everything"}, dependencies={"till": "the office's"}, may_approve=True),
}
# Loading the system's certificates would take longer than most tests.
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def users(request):
    return CALLERS.get(request.headers.get("Authorization", "").removeprefix("Bearer ") or request.cookies.get("user"))


def by(user):
    return {"Authorization": f"Bearer {user}"}


def clerk(db, ledger, **options):
    @tool(requires_confirmation=True, permission="payments")
    def pay(cents: int, run_context: RunContext):
        ledger.add(cents)
        return f"Paid {cents} from {run_context.dependencies['till']} till with {sorted(run_context.permissions)}."

    return Agent(name="clerk", model=ScriptedModel(), tools=[pay], db=db, **options)


@contextlib.contextmanager
def running(app):
    listening = socket.create_server(("127.0.0.1", 0))
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
    thread = threading.Thread(target=server.run, args=([listening],), daemon=True)
    thread.start()
    wait_until(lambda: server.started or not thread.is_alive())
    try:
        yield f"http://127.0.0.1:{listening.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


def is_draining(db, run_id):
    """Whether the run is granted nothing more. Opening a gate sooner would race with that."""
    with contextlib.closing(sqlite3.connect(db.db_file)) as tape:
        return (
            tape.execute("SELECT control FROM teamtape_runs WHERE run_id = ?", [run_id]).fetchone()[0].endswith("true]")
        )


class Event(NamedTuple):
    name: str
    id: str | None
    data: dict | None


def parse(lines):
    """A comment is an event named ":"."""
    fields = {}
    for line in lines:
        name, _, value = line.partition(": ")
        if line.startswith(":"):
            yield Event(":", None, None)
        elif line:
            fields[name] = value
        else:
            if "data" in fields:
                yield Event(fields.get("event"), fields.get("id"), json.loads(fields["data"]))
            fields = {}


def text_of(events, member=None):
    text = ""
    for name, _, data in events:
        if name in ("text_delta", "text_discarded") and member in (None, data["member"]):
            text = text + data["content"] if name == "text_delta" else ""
    return text


class Client(httpx2.Client):
    def __init__(self, url, user="ann"):
        super().__init__(base_url=url, headers=by(user) if user else {}, timeout=60, verify=NO_TLS, trust_env=False)
        self.url = url

    def ok(self, method, path, user=None, status=200, **body):
        response = self.request(method, path, json=body if method == "POST" else None, headers=user and by(user))
        assert response.status_code == status, response.text
        return response.json() if response.content else None

    def refused(self, status, method, path, user=None, **body):
        return self.ok(method, path, user, status, **body)["error"]

    def events(self, path, after=None, **body):
        """Closing the generator drops the connection."""
        headers, method = {"Last-Event-ID": after} if after else {}, "POST" if body else "GET"
        with self.stream(method, path, json=body | {"stream": True} if body else None, headers=headers) as response:
            assert response.status_code == 200, response.read()
            yield from parse(response.iter_lines())
