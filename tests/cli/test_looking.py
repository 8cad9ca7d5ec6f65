"""The commands that read, copy and measure."""

import re
from pathlib import Path

from stores.postgres_server import PASSWORD
from support import QUESTION, ROOT
from teamtape import Agent, SqliteDb
from teamtape.testing import ScriptedModel

DESK = str(ROOT / "tests/config/samples/team.yaml")
CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


def test_show_has_routes_verdicts_the_stop_and_the_spend(teamtape):
    teamtape("run", DESK, "What is the weather in Paris?", "--db", "desk.db")
    shown = teamtape("show", "--db", "desk.db").out
    in_order = [
        *(
            "desk completed",
            "research  round 1",
            "weather-agent",
            "tool: get_weather(city='Paris') -> Paris is cloudy.",
        ),
        *("rejected: Give advice.", "writer  round 2", "why: The reviewer rejected the work.", "approved"),
        *("stop (finished)", "Spent: 4 model calls, 1 tool call", "cost 0.00", "Paris is cloudy. Take a coat."),
    ]
    assert re.search(".*".join(map(re.escape, in_order)), shown, re.DOTALL), shown


def test_runs_are_found_by_a_unique_start(teamtape, project):
    for run_id in ("job", "job-1", "job-22"):
        teamtape("run", QUESTION, "--run-id", run_id)
    found = [teamtape("show", *words, "--json").json["run_id"] for words in ([], ["job"], ["job-2"], ["job-2~1"])]
    assert found == ["job-22", "job", "job-22", "job-22~1"]
    assert "job-1, job-22" in teamtape("show", "job-", code=2).err
    assert "No run" in teamtape("show", "j%", code=2).err
    assert "\n5 assistant: The weather" in teamtape("show", "--messages").out


def test_diff_sets_a_fork_beside_its_source(teamtape, project):
    teamtape("run", QUESTION, "--run-id", "first")
    assert "not a fork" in teamtape("diff", code=2).err
    teamtape("rerun", "--correct", "weather-agent=The weather in Paris is 很好.")
    shown = teamtape("diff").out
    assert "Paris is [-cloudy-]{+很好+}." in shown and re.search(r"model calls +6 +1\n", shown)
    assert teamtape("diff", "--json").json["members"] == {"weather-agent": "other output", "population-agent": "reused"}
    assert "The answers are the same." in teamtape("diff", "fir", "first").out


def test_control_characters_never_reach_the_terminal_and_json_keeps_them(teamtape):
    nasty = "\x1b]0;x\x07\x9b2J\x7f\r\u202e[/bold]"
    Path("nasty.py").write_text(
        "from teamtape import Agent, Team\nfrom teamtape.testing import ScriptedModel\n"
        f"def echo(text: str):\n    return {nasty!r}\n"
        f"team = Team([Agent(name={nasty!r}, tools=[echo])], model=ScriptedModel())\n"
    )
    ran = teamtape("run", "nasty:team", nasty, "--session", nasty, "--run-id", nasty)
    commands = [["regenerate", "-t", "nasty:team", "-i", nasty], ["check", "nasty:team"], ["show", "--full"]]
    commands += [["show"], ["show", "--messages"], ["diff"], ["runs"], ["sessions"]]
    for result in (ran, *(teamtape(*words, *flag) for words in commands for flag in ([], ["--json"]))):
        assert "[/bold]" in result.out and not CONTROLS.search(result.out + result.err)
    assert teamtape("show", nasty, "--json").json["content"] == nasty


def test_a_session_moves_to_another_database_and_is_deleted(teamtape, project):
    answer = teamtape("run", QUESTION, "--session", "../trip").out
    assert teamtape("export").out == "___trip.jsonl\n"
    assert "--force" in teamtape("export", code=2).err
    elsewhere = ["--db", "other.db", "--table", "copies"]
    assert teamtape("import", "___trip.jsonl", *elsewhere, "--json").json == {"session_id": "../trip"}
    assert teamtape("show", *elsewhere).out.endswith(answer)
    assert "--yes" in teamtape("delete", "../t", code=2).err
    teamtape("delete", "../t", "--yes")
    assert [len(teamtape("sessions", *where, "--json").json) for where in ([], elsewhere)] == [0, 1]


def test_cascading_after_a_deletion_erases_what_it_spared(teamtape, inline):
    agent = Agent(model=ScriptedModel(), db=SqliteDb())
    agent.run("A secret.", session_id="source")
    agent.fork_session("source", new_session_id="copy")
    teamtape("delete", "source", "--yes")
    assert "A secret." in teamtape("sessions").out
    teamtape("delete", "sou", "--cascade", "--yes", code=2)
    teamtape("delete", "source", "--cascade", "--yes")
    assert teamtape("sessions", "--json").json == []


def test_it_reads_what_a_program_wrote(teamtape, inline):
    agent = Agent(model=ScriptedModel(), db=SqliteDb())
    for user in ("ana", "bo"):
        agent.run(f"I am {user}.", session_id=f"of-{user}", user_id=user)
    assert re.search(r"of-bo .* 1 +completed +I am bo.\nof-ana ", teamtape("sessions").out)
    assert [each["session_id"] for each in teamtape("sessions", "--user", "ana", "--json").json] == ["of-ana"]
    assert [each["input"] for each in teamtape("runs", "-s", "of-a", "--json").json] == ["I am ana."]


def test_evaluating_regenerating_and_comparing(teamtape, project):
    own = teamtape("run", QUESTION, "--json").json["run_id"]
    assert teamtape("eval", "questions.jsonl", "--budget", "max_model_calls=30", "--json", code=4).json["failed"]
    base = teamtape("eval", "questions.jsonl", "--json", "-o", "items.csv").json
    assert (base["scores"]["contains"]["mean"], base["metrics"]["model_calls"]) == (1, 72)
    assert len(Path("items.csv").read_text(encoding="utf-8").splitlines()) == 13

    short = teamtape("eval", "--regenerate", "questions", "--name", "short", "-i", "Only the weather.", "--json").json
    assert short["metrics"]["model_calls"] == 12
    assert teamtape("compare", "--json").json["differences"]["contains"]["difference"] == -0.5
    assert "higher for questions" in teamtape("compare", "short", "questions").out
    assert teamtape("show", "--json").json["run_id"] == own
    assert [len(teamtape("sessions", *flag, "--json").json) for flag in ([], ["--evals"])] == [1, 13]


def test_evaluating_with_other_columns_and_the_users_scorer(teamtape, project):
    Path("rows.csv").write_text("q,most\nHow is Oslo?,500\nHow is Lima?,5\n")
    Path("scoring.py").write_text("def brief(run, target):\n    return len(run.content) < int(target)\n")
    done = teamtape("eval", "team.yaml", "rows.csv", "--input", "q", "--target", "most", "--scorer", "scoring:brief")
    assert re.search(r"brief +0\.500", done.out)
    file = Path("team.yaml")
    file.write_text(file.read_text().replace("Answer from", "Reply from"))
    assert "--reuse 'rows'" in teamtape("eval", "rows.csv", "--input", "q", "--target", "most", code=2).err


def test_check_reports_on_a_file(teamtape, project):
    assert teamtape("check", "--json").json["worst_case_model_calls"] == 20
    assert "Log: temporary" in teamtape("check", DESK).out


def test_over_postgresql_with_its_password_never_shown(teamtape, project, postgres):
    where = ["--db", postgres.url, "--table", postgres.new_table()]
    results = [teamtape("run", QUESTION, "--run-id", "first", *where), teamtape("regenerate", "fir", *where)]
    results += [teamtape(command, *where) for command in ("sessions", "runs", "show", "diff", "check")]
    results.append(teamtape("show", "none", *where, code=2))
    assert "Regenerated from first" in results[4].out and not Path("teamtape.db").exists()
    assert not any(PASSWORD in each.out + each.err for each in results)
