import itertools
import json

import pytest

from improving import planted
from support import http_model, said, speaker
from teamtape import Agent, ConfigurationError, ModelError, Team, blame, evaluate, load_evaluation, tool
from teamtape.evaluation import judge
from teamtape.testing import ScriptedModel, call


def with_faults(kind, count, server, db):
    server.script = script = planted.Script()
    done = evaluate(
        planted.team_of(kind, http_model(server), db),
        planted.rows_of(kind, count),
        name=kind,
        id="id",
        scorers=[planted.is_good],
    )
    assert done.scores["is_good"].mean == 0
    script.planting = False
    return done


@pytest.mark.parametrize("kind", planted.STEPS)
@pytest.mark.slow
def test_it_names_the_planted_step_and_not_an_earlier_one_that_redoes_it(runtime, server, db, kind):
    done = with_faults(kind, len(planted.STEPS[kind]), server, db)
    before, calls = list(done.items), len(server.requests)
    report = blame(done, samples=1)
    assert [(item.member, item.step) for item in report.items] == [
        (item.row["member"], item.row["step"]) for item in before
    ]
    assert all("BAD" not in db.get_run(item.run_id).content for item in report.items)
    assert (report.metrics.model_calls, report.metrics.reused.model_calls > 0) == (len(server.requests) - calls, True)
    assert list(load_evaluation(kind, db).items) == before
    assert [(len(turn.alternatives), turn.current.run_id) for turn in db.get_turns(before[0].session_id)] == [
        (0, before[0].run_id)
    ]


def test_the_report_has_shares_and_a_later_call_pays_only_for_the_rest(inline, server, db):
    done = with_faults("sequential", 2, server, db)
    part = blame(done, budget={"max_model_calls": 10})
    assert (part.complete, part.members, len(server.requests) - 8) == (False, {}, 10)
    assert "leave out 2 items" in str(part)
    report = blame(done)
    assert (report.metrics.model_calls, blame(done).items) == (len(server.requests) - 8, report.items)
    assert {name: each.share for name, each in report.members.items()} == {"a": 0.5, "b": 0.5, "c": 0, "d": 0}
    assert (round(report.members["a"].low, 3), round(report.members["c"].high, 3)) == (0.095, 0.658)
    assert "b, at step 1: changing it cured 4 of 4 tries, and keeping it 0 of 4." in str(report)
    assert json.loads(json.dumps(report.to_dict()))["items"][1]["evidence"][0]["finding"] == "luck"
    assert [each.name for each in db.get_evaluations()] == ["sequential"]
    assert (db.delete_evaluation("sequential"), db.get_runs()) == (True, [])


def stubborn(request):
    """The solver is always wrong, and the writer repeats it."""
    return "wrong" if speaker(request) == "solver" or "wrong" in said(request) else "right"


def is_right(run, target):
    return run.content == "right"


def pipeline(db, model=None, **solver):
    members = [Agent(name="reader"), Agent(name="solver", **solver), Agent(name="writer")]
    return Team(members, protocol="sequential", model=model or ScriptedModel(stubborn), db=db)


def test_a_fault_that_sampling_never_cures_names_nobody_until_a_model_or_a_fix_does(runtime, db):
    done = evaluate(pipeline(db), [{"input": "Go."}], name="e", scorers=[is_right])
    [item] = blame(done).items
    assert (item.member, item.reason) == (None, "No single step cures it.")
    # Either would also cure it at the writer, who only repeated the error.
    for how in ({"model": ScriptedModel(["right"], id="strong")}, {"fix": lambda step, row: "right"}):
        assert [(item.member, item.step) for item in blame(done, **how).items] == [("solver", 1)]


def test_two_faults_that_each_suffice_name_nobody(inline, db):
    team = Team([Agent(name="a"), Agent(name="b")], protocol="broadcast", model=ScriptedModel(["wrong"]), db=db)
    team.model = ScriptedModel(
        lambda request: "right" if speaker(request) == "team" and "wrong" not in said(request) else "wrong"
    )
    done = evaluate(team, [{"input": "Go."}], name="e", scorers=[is_right])
    report = blame(done, fix=lambda step, row: "right" if step.member in ("a", "b") else None)
    assert (report.items[0].member, "(nobody)" in str(report)) == (None, True)


def test_a_step_that_failed_is_at_fault(inline, server, db):
    calls = itertools.count()
    server.script = lambda request: ModelError("Gone.") if next(calls) == 1 else "right"
    done = evaluate(pipeline(db, http_model(server)), [{"input": "Go."}], name="e", scorers=[is_right])
    assert (done.failures, blame(done).items[0].member) == ({"aborted": 1}, "solver")


def test_a_probe_that_would_write_is_skipped_unless_that_is_allowed(runtime, db, ledger):
    def pay() -> str:
        ledger.add("paid")
        return "wrong" if len(ledger.entries()) == 1 else "right"

    team = pipeline(db, ScriptedModel(lambda request: "wrong" if "wrong" in said(request) else "right"), tools=[pay])
    team.members[1].model = ScriptedModel()
    done = evaluate(team, [{"input": "Go."}], name="e", scorers=[is_right])
    report = blame(done)
    assert ([each.finding for each in report.items[0].evidence], ledger.entries()) == (
        ["skipped", "skipped", "no cure"],
        ["paid"],
    )
    assert "2 steps could not be tried: solver would call pay" in str(report)
    assert blame(done, allow_writes=True).items[0].member == "solver"


class Cart(list):
    def outcome(self):
        return list(self)


def test_in_a_conversation_with_an_environment_it_finds_the_turn(runtime, server, db):
    slips = iter(["Salt"])

    def plays(request):
        last = request.messages[-1]
        if speaker(request) == "customer":
            return ["Rice", "Milk", "###STOP###"][sum(each.role == "assistant" for each in request.messages) - 1]
        if last.role == "tool":
            return "Done."
        return call("add", product=next(slips, "Rice") if last.content == "Rice" else last.content)

    def add(product: str, run_context) -> str:
        run_context.environment.append(product)
        return "Added."

    server.script, model = plays, http_model(server)
    options = {"user": Agent(name="customer", model=model), "environment": lambda row: Cart()}
    scorers = {"cart": lambda run, target, outcome: outcome == ["Tea", "Rice", "Milk"]}
    clerk = Agent(name="clerk", model=model, tools=[add], db=db)
    report = blame(evaluate(clerk, [{"input": "Tea"}], name="e", scorers=scorers, **options))
    [item] = report.items
    assert (item.member, item.turn, item.evidence[0].finding, report.other_metrics.model_calls > 0) == (
        "clerk",
        2,
        "luck",
        True,
    )
    assert db.get_run(item.run_id).input == "Rice"
    with pytest.raises(ConfigurationError, match="pass user= again"):
        blame(load_evaluation("e", db), team=clerk, scorer=scorers)


def test_one_slip_of_a_judge_is_nobodys_fault(inline, server, db):
    calls = itertools.count()
    server.script = lambda request: (
        f"Fine {next(calls)}."
        if speaker(request) != "judge"
        else f"GRADE: {'PASS' if len(server.requests) > 4 else 'FAIL'}"
    )
    model = http_model(server)
    report = blame(
        evaluate(pipeline(db, model), [{"input": "Go.", "target": "Fine."}], name="e", scorers=[judge(model)])
    )
    assert ([each.finding for each in report.items[0].evidence], report.other_metrics.model_calls) == (["luck"] * 3, 12)


def test_a_model_that_is_down_shows_nothing_and_is_tried_again_by_the_next_call(inline, server, db):
    done, strong = (
        evaluate(pipeline(db), [{"input": "Go."}], name="e", scorers=[is_right]),
        http_model(server, retries=0),
    )
    server.script = [ModelError("Down.", "transient")]
    assert "3 steps could not be tried: A model failed" in str(blame(done, model=strong))
    server.script = ["right"]
    assert blame(done, model=strong).items[0].member == "solver"


def test_a_simulated_users_tool_is_no_way_around_the_ban_on_writes(inline, db, ledger):
    def pay() -> str:
        ledger.add("paid")
        return "###STOP###"

    user = Agent(
        name="customer",
        model=ScriptedModel(lambda request: "###STOP###" if request.messages[-1].role == "tool" else call("pay")),
        tools=[pay],
    )
    report = blame(evaluate(pipeline(db), [{"input": "Go."}], name="e", scorers=[is_right], user=user))
    assert (ledger.entries(), "customer would call pay" in str(report)) == (["paid"], True)


@pytest.mark.parametrize("alone", [True, False])
def test_a_fix_replaces_a_steps_words_and_keeps_what_it_did_to_the_environment(runtime, db, alone):
    def add(run_context) -> str:
        run_context.environment.append("tea")
        return "Added."

    clerk = Agent(name="clerk", model=ScriptedModel([call("add"), "wrong"]), tools=[add], db=db)
    scorers = {
        "both": lambda run, target, outcome: (
            (run.content, run.messages[-1].content, outcome) == ("right", "right", ["tea"])
        )
    }
    team = clerk if alone else Team([clerk], protocol="sequential", db=db)
    done = evaluate(team, [{"input": "Go."}], name="e", scorers=scorers, environment=lambda row: Cart())
    assert blame(done, fix=lambda step, row: "right").items[0].member == "clerk"


def test_what_it_cannot_do_is_refused(inline, db):
    @tool(idempotent=True)
    def look(run_context) -> str:
        return run_context.dependencies["key"]

    team, rows = pipeline(db, tools=[look]), [{"input": "Go.", "secrets": {"key": "k"}}]
    done = evaluate(team, rows, name="e", scorers={"a": is_right, "b": is_right}, dependencies="secrets")
    for source, options, message in [
        (done, {}, "Say which one score"),
        (done, {"scorer": "c"}, "has no score 'c'"),
        (done, {"scorer": "a"}, "pass dependencies= again"),
        (done, {"scorer": "a", "ids": ["x"]}, "no item with the id 'x'"),
        (done, {"scorer": "a", "fix": print, "model": ScriptedModel()}, "not both"),
        (load_evaluation("e", db), {"scorer": "a", "team": team}, "Scorers are not stored"),
        (done, {"scorer": "a", "team": pipeline(db)}, "solver differs in its tool look"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            blame(source, **options)
