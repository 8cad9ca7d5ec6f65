"""Nodes and PostgreSQL go and come while there is work to do."""

from collections import Counter

from cluster.ray_cluster import HEAD, WORKER, result_of
from support import wait_until

RUNS = 24
BATCH = """
    import asyncio, json, os, sys
    import psutil, teamtape
    from support import Ledger, travel_team
    from teamtape.testing import ScriptedModel

    ledger = Ledger(sys.argv[1])

    @teamtape.tool(idempotent=True)
    async def get_weather(city: str, run_context: teamtape.RunContext) -> str:
        batch = run_context.metadata["batch"]
        ledger.add([city, run_context.idempotency_key, os.environ["NODE"]], f"{batch}-calls")
        await ledger.await_at(batch)
        ledger.add(city, f"{batch}-returns")
        return f"{city} is cloudy."

    def get_population(city: str, run_context: teamtape.RunContext) -> str:
        ledger.add(city, f"{run_context.metadata['batch']}-once")  # Not idempotent.
        return f"{city} is crowded."

    db = teamtape.PostgresDb(os.environ["DATABASE_URL"], session_table=sys.argv[2], retry_seconds=120)
    team = travel_team(ScriptedModel(), db, get_weather, get_population)

    async def batch(name):
        numbers = range(int(sys.argv[3]))
        asks = (team.arun(f"Of City{n}", run_id=f"{name}{n}", metadata={"batch": name}) for n in numbers)
        return [run.content for run in await asyncio.gather(*asks)]

    answers = {"restart": asyncio.run(batch("restart"))}
    nodes = {name: psutil.Process(pid).environ()["NODE"] for name, pid in teamtape.actor_processes().items()}
    print(json.dumps(answers | {"kill": asyncio.run(batch("kill")), "nodes": nodes}))
"""


def test_a_batch_outlasts_a_database_restart_and_another_a_dead_node(cluster, postgres, ledger):
    db = postgres.db()
    script = cluster.project({"main.py": BATCH}) / "main.py"
    driver = cluster.start_driver(script, ledger.folder, db._location.table, RUNS, DATABASE_URL=postgres.url)

    def wait_for(book):
        wait_until(lambda: len(ledger.entries(book)) >= RUNS or driver.poll() is not None, 150)

    wait_for("restart-calls")
    postgres.stop()
    ledger.open("restart")
    wait_for("restart-returns")
    postgres.start()

    wait_for("kill-calls")
    # A tool that is not idempotent would pause its run if it died, so those are let finish.
    wait_until(lambda: all((run := db.get_run(f"kill{number}~2")) and run.content for number in range(RUNS)))
    cluster.kill(WORKER)
    ledger.open("kill")
    result = result_of(driver)

    cities = [f"City{number}" for number in range(RUNS)]
    assert {result["nodes"]["shard-0"], result["nodes"]["shard-1"]} == {HEAD, WORKER}
    for batch in ("restart", "kill"):
        assert result[batch] == [f"{city} is cloudy. {city} is crowded." for city in cities]
        assert sorted(ledger.entries(f"{batch}-once")) == sorted(cities)
        assert len({(city, key) for city, key, _ in ledger.entries(f"{batch}-calls")}) == RUNS
    assert len(ledger.entries("restart-calls")) == RUNS
    calls = ledger.entries("kill-calls")
    repeated = {city for city, count in Counter(city for city, *_ in calls).items() if count > 1}
    assert repeated and repeated == {city for city, _, node in calls if node == WORKER}


WAITING = """
    import asyncio, json, os, sys
    import ray, teamtape
    from support import Ledger, await_until, wait_until
    from teamtape.testing import ScriptedModel

    def where() -> str:
        return os.environ["NODE"]

    teamtape.connect(wait_for_nodes=True, max_in_flight=1, max_queued=1)
    wait_until(lambda: "disk" not in ray.cluster_resources(), 60)
    agent = teamtape.Agent(name="reader", model=ScriptedModel(), tools=[where], ray_options={"resources": {"disk": 1}})

    async def main():
        asks = [asyncio.create_task(agent.arun("Where?")) for _ in range(3)]
        await await_until(lambda: any("reader" in each["name"] for each in ray.util.list_named_actors(True)), 60)
        Ledger(sys.argv[1]).add("waiting")
        ends = await asyncio.gather(*asks, return_exceptions=True)
        return [type(end).__name__ if isinstance(end, Exception) else end.content for end in ends]

    print(json.dumps({"ends": asyncio.run(main())}))
"""


def test_work_waits_for_a_node_to_join_and_past_the_queue_is_refused(head_alone, ledger):
    driver = head_alone.start_driver(head_alone.project({"main.py": WAITING}) / "main.py", ledger.folder)
    wait_until(lambda: ledger.entries() or driver.poll() is not None, 150)
    head_alone.start_worker()
    assert result_of(driver)["ends"] == [WORKER, WORKER, "OverloadedError"]


def test_a_node_that_joins_during_a_batch_gets_work_and_its_large_values(head_alone, ledger):
    source = """
        import json, os, sys
        from support import Ledger
        from teamtape import Team

        TABLE = os.urandom(1_000_000)

        def where(brief):
            return [os.environ["NODE"], len(TABLE)]

        team, seen = Team([where], protocol="sequential"), []
        while len(seen) < 2:
            if (place := team.run("Where?").content) not in seen:
                seen.append(place)
                Ledger(sys.argv[1]).open()
        print(json.dumps({"seen": seen}))
    """
    driver = head_alone.start_driver(head_alone.project({"main.py": source}) / "main.py", ledger.folder)
    wait_until(ledger.is_open)
    head_alone.start_worker()
    assert result_of(driver) == {"seen": [[HEAD, 1_000_000], [WORKER, 1_000_000]]}
