"""Runs that outlive their driver."""

import os
import signal

from cluster.ray_cluster import result_of
from support import wait_until
from teamtape import RunStatus, SqliteDb

DESK = """
    import json, os, sys
    import teamtape
    from support import Ledger
    from teamtape.testing import ScriptedModel, call
    import wording

    ledger = Ledger(sys.argv[1])

    @teamtape.tool(idempotent=True)
    async def look_up(name: str) -> str:
        ledger.add(name, "started")
        await ledger.await_at(name)
        return f"{wording.GREETING} {name}"

    @teamtape.tool(requires_confirmation=True)
    def pay(name: str) -> str:
        ledger.add(name)
        return "Paid."

    def script(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else call(last.content.split()[0], name=last.content.split()[1])

    teamtape.connect(detached=True, namespace="desk", replicas=1)
    db = teamtape.SqliteDb(sys.argv[2])
    desk = teamtape.Agent(name="desk", model=ScriptedModel(script), tools=[look_up, pay], db=db)

    def report(**facts):
        print(json.dumps(facts | {"actors": teamtape.actor_processes()}))
"""
DRIVERS = {
    "submit.py": """
    for order in ("look_up kept", "look_up dropped", "look_up orphan", "pay ann"):
        desk.submit(order, run_id=order.split()[1])
    report()
""",
    "attend.py": """
    cancelled = desk.cancel_run("dropped")
    paused = desk.wait_run("ann")
    paused.requirements[0].confirm()
    paid = desk.continue_run(paused).content
    ledger.open("kept")
    *events, kept = desk.watch("kept")
    report(cancelled=cancelled, paid=paid, kept=kept.content, events=len(events))
""",
    "recover.py": """
    report(recovered=[run.content for run in desk.recover()])
""",
    "end.py": """
    ledger.open("new")
    report(answer=desk.run("look_up new").content)
    teamtape.disconnect(end_detached=True)
""",
}


def is_running(pid):
    return os.path.exists(f"/proc/{pid}")


def test_detached_actors_serve_one_driver_after_another(cluster, ledger, tmp_path):
    db = SqliteDb(tmp_path / "tape.db")
    scripts = {name: DESK + rest for name, rest in DRIVERS.items()}
    project = cluster.project(scripts | {"wording.py": "GREETING = 'Hello'"})

    def drive(script):
        return result_of(cluster.start_driver(project / script, ledger.folder, db.db_file))

    actors = drive("submit.py")["actors"]
    wait_until(lambda: len(ledger.entries("started")) == 3)
    attended = drive("attend.py")
    assert attended.pop("events") > 0
    assert attended == {"cancelled": True, "paid": "Paid.", "kept": "Hello kept", "actors": actors}
    assert (ledger.entries(), db.get_run("dropped").status) == (["ann"], RunStatus.cancelled)

    # With no driver left, the actors restart, but the definitions in their memory are gone.
    for pid in actors.values():
        os.kill(pid, signal.SIGKILL)
    ledger.open("orphan")
    assert db.get_run("orphan").status is RunStatus.running
    recovered = drive("recover.py")
    assert recovered["recovered"] == ["Hello orphan"]
    assert recovered["actors"].keys() == actors.keys()

    # Other code of the same name gets an actor of its own, and shares the session actor.
    (project / "wording.py").write_text("GREETING = 'Good morning'")
    ended = drive("end.py")
    assert ended["answer"] == "Good morning new"
    assert sorted(name.partition("-")[0] for name in ended["actors"]) == ["agent", "agent", "session"]
    wait_until(lambda: not any(map(is_running, ended["actors"].values())))
