"""A driver's code and credentials reach other nodes, and what the nodes lack is named."""

import shutil

import pytest

from cluster.ray_cluster import HEAD, RAY, WORKER, result_of
from support import ROOT, finish_script, wait_until
from teamtape.testing import ModelServer

PROJECT = {
    "main.py": """
        import json, os, sys
        import psutil, teamtape
        from forecasts.tools import get_weather
        from support import Ledger, travel_team

        ledger = Ledger(sys.argv[1])

        def get_population(city: str, run_context: teamtape.RunContext) -> str:
            from census import COUNT  # Which the driver never imports.

            sees_driver = os.path.exists(sys.path[0] + "/main.py") or "OPENAI_API_KEY" in os.environ
            ledger.add([os.environ["NODE"], sees_driver], run_context.dependencies["book"])
            return COUNT

        team = travel_team(teamtape.OpenAIChat("m"), teamtape.SqliteDb(sys.argv[2]), get_weather, get_population)
        def ask(number):
            return team.run("Tell me of Paris", run_id=f"r{number}", dependencies={"book": sys.argv[3]}).content

        answers = {ask(number) for number in range(4)}
        ledger.add(sys.argv[3], "ready")
        ledger.wait_at(sys.argv[3])
        answers |= {ask(number) for number in range(4, 8)}
        nodes = {name: psutil.Process(pid).environ()["NODE"] for name, pid in teamtape.actor_processes().items()}
        print(json.dumps({"answers": list(answers), "nodes": nodes}))
    """,
    "forecasts/__init__.py": "",
    "forecasts/tools.py": """
        def get_weather(city: str) -> str:
            from .sky import SKY

            return SKY
    """,
}


def test_two_drivers_each_bring_their_own_modules_and_key(cluster, ledger, tmp_path):
    with ModelServer(api_key="sk-left-key") as left, ModelServer(api_key="sk-right-key") as right:
        drivers = {}
        for name, server in (("left", left), ("right", right)):
            own = {"forecasts/sky.py": f"SKY = '{name} sky.'", "census.py": f"COUNT = '{name} count.'"}
            drivers[name] = cluster.start_driver(
                cluster.project(PROJECT | own) / "main.py",
                *(ledger.folder, tmp_path / f"{name}.db", name),
                OPENAI_BASE_URL=server.url,
                OPENAI_API_KEY=f"sk-{name}-key",
            )
        wait_until(lambda: len(ledger.entries("ready")) == 2 or any(each.poll() for each in drivers.values()), 150)
        for name, driver in drivers.items():  # The second goes on after the first has ended its actors.
            ledger.open(name)
            result = result_of(driver)
            assert result["answers"] == [f"{name} sky. {name} count."]
            assert {tuple(entry) for entry in ledger.entries(name)} == {(HEAD, False), (WORKER, False)}
            for group in ("team", "member-weather-agent", "member-population-agent"):
                assert {result["nodes"].pop(f"{group}-{number}") for number in range(2)} == {HEAD, WORKER}
            assert result["nodes"] == {"session-0": HEAD}
    logs = [file for file in (cluster.folder / "ray").rglob("*") if file.is_file()]
    assert logs and not [file for file in logs if b"sk-left-key" in file.read_bytes()]


def test_the_example_runs_as_a_ray_job(cluster, tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "cluster", tmp_path / "job")
    submit = ["job", "submit", "--working-dir", ".", "--", "python", "batch.py", "--db", tmp_path / "tape.db"]
    job = cluster.launch([*RAY, *submit], folder, RAY_ADDRESS=f"http://127.0.0.1:{cluster.dashboard_port}")
    assert "20 of 20 runs completed, on 7 actors" in finish_script(job)[0]


RESOURCES = """
    import json, teamtape
    from teamtape.testing import ScriptedModel

    def where() -> str:
        import support  # Beside the script, which itself imports nothing from there.

        return support.os.environ["NODE"]

    def answer(name, **options):
        agent = teamtape.Agent(name=name, model=ScriptedModel(), tools=[where], **options)
        try:
            return agent.run("Where?").content
        except teamtape.TeamtapeError as error:
            return f"{type(error).__name__}: {error}"

    disk = {"resources": {"disk": 1}}
    print(json.dumps({
        "gpu": answer("painter", ray_options={"num_gpus": 1}),
        "replicas": answer("copier", ray_options=disk, replicas=2),
        "disk": answer("reader", ray_options=disk),
        "taken": answer("writer", ray_options=disk),
        "environment": answer("guest", ray_options={"runtime_env": {"working_dir": "file:///missing.zip"}}),
        "typo": answer("typist", ray_options={"num_gpu": 1}),
    }))
"""


def test_members_get_their_resources_or_hear_why_not(cluster):
    result = result_of(cluster.start_driver(cluster.project({"main.py": RESOURCES}) / "main.py"))
    assert result["disk"] == WORKER
    assert result["gpu"].startswith("ClusterError: painter asks for GPU=1, which this cluster cannot give")
    assert result["replicas"].startswith("ClusterError: copier asks for disk=1 for each of 2 replicas")
    assert result["taken"].startswith("ClusterError: writer asks for disk=1") and "is disk=0" in result["taken"]
    assert (
        result["environment"].startswith("ClusterError: The actor member-guest") and "missing" in result["environment"]
    )
    assert result["typo"].startswith("ConfigurationError: The ray_options of typist are not valid")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("uninstalled", f"The node {WORKER} cannot import teamtape (No module named 'teamtape_actors')"),
        ("teamtape-0.0.1.dist-info/METADATA", f"The node {WORKER} has teamtape 0.0.1, and the driver has"),
    ],
    ids=["missing", "other version"],
)
def test_a_node_without_our_teamtape_is_named_and_avoided(cluster, file, message):
    script = RESOURCES.partition("    disk =")[0]
    script += (
        """    print(json.dumps({"there": answer("a", ray_options={"resources": {"disk": 1}}), "any": answer("b")}))"""
    )
    (path := cluster.site / file).parent.mkdir(exist_ok=True)
    path.write_text("Name: teamtape\nVersion: 0.0.1\n")
    try:
        result = result_of(cluster.start_driver(cluster.project({"main.py": script}) / "main.py"))
    finally:
        path.unlink()
        if path.parent != cluster.site:
            path.parent.rmdir()
    assert result["there"].startswith(f"ClusterError: {message}")
    assert result["any"] == HEAD
