"""The pages of evaluations, comparisons, blame and searches, in real Chromium."""

import asyncio
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path
from urllib.parse import urlencode

import pytest

from teamtape import Agent, Prices, RunContext, SqliteDb, Team, blame, evaluate, optimize
from teamtape.evaluation import judge, number
from teamtape.testing import ScriptedModel
from teamtape.viewer import reports

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=console.log(1)><b>bold</b>"
PRICES = Prices(input=1, output=1)


def part(page, name):
    return page.get_by_role("region", name=name, exact=True)


def rows_of(page, name):
    return part(page, name).locator("tbody tr")


def ids(page):
    return rows_of(page, "Items").locator("td:first-child")


def figure(page, label):
    return page.locator(".figures div", has=page.get_by_text(label, exact=True)).locator("dd")


def visit(page, route, **parameters):
    page.goto(f"#/{route}?{urlencode(parameters)}")


def echoes(request):
    return request.messages[-1].content


def right(run, target):
    return run.content == target


def run_evaluation(db, name, rows=4, script=echoes, prices=PRICES, tools=(), **options):
    """Row n asks "n", and wants that back."""
    data = [{"id": each, "input": str(each), "target": str(each)} for each in range(rows)]
    agent = Agent(name="echo", model=ScriptedModel(script, prices=prices), tools=tools, db=db)
    return evaluate(agent, data, name=name, id="id", **{"scorers": [right]} | options)


def knows(*known):
    return lambda request: echoes(request) if int(echoes(request)) in known else "?"


def test_a_running_evaluation_has_no_failures_and_no_verdict(page, db, monkeypatch):
    monkeypatch.setattr(reports, "LEASE_SECONDS", 0)  # So that only its runs under way say that it is alive.
    go_on = threading.Event()

    async def stalls(request):
        while int(echoes(request)) >= 8 and not go_on.is_set():
            await asyncio.sleep(0.02)
        return echoes(request)

    run_evaluation(db, "wrong", 12, knows())
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_evaluation, db, "live", 12, stalls)
        try:
            visit(page, "evaluations")
            row = rows_of(page, "Scores").filter(has_text="live")
            expect(row.locator(".status")).to_have_text("running, 8 of 12")
            expect(row.locator(".estimate")).to_have_text("1.000 so far")
            expect(row.locator("td").nth(3)).to_have_text("0")
            expect(page.locator(".point.partial text")).to_have_text("live (so far)")

            page.get_by_role("button", name="Compare").click()
            expect(page.locator(".verdict")).to_have_text("There is no verdict until both are complete.")
            expect(page.locator(".note")).to_contain_text(["live is running"])

            visit(page, "evaluation", name="live", which="wrong")
            expect(part(page, "Items")).to_contain_text("No such items.")
            page.get_by_role("link", name="Not finished").click()
            expect(ids(page)).to_have_text(["8", "9", "10", "11"])
            expect(page.locator("main .bad")).to_have_count(0)
        finally:
            go_on.set()
        running.result()
    visit(page, "comparison", first="wrong", second="live")
    expect(page.locator(".verdict")).to_contain_text("Scores are higher for live")


def test_an_interrupted_evaluation_is_not_running(page, db, monkeypatch):
    def gives_up(progress):
        if progress.done == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        run_evaluation(db, "left", concurrency=1, progress=gives_up)
    monkeypatch.setattr(reports, "LEASE_SECONDS", 0)
    visit(page, "evaluation", name="left")
    expect(page.locator(".status")).to_have_text("interrupted, 1 of 4")
    expect(page.locator(".note")).to_contain_text("The same call again goes on with it.")


def test_an_item_that_was_held_up_is_no_failure(page, db):
    def leaves(row):
        return 1 / row["id"] and None

    run_evaluation(db, "talks", 2, user=leaves)
    visit(page, "evaluation", name="talks")
    expect(page.locator(".status")).to_have_text("incomplete, 1 of 2")
    expect(page.locator("summary")).to_contain_text("not finished (user): The simulated user failed.")
    expect(page.locator(".estimate")).to_have_text("1.000 so far")


def test_an_evaluation_that_its_budget_stopped_is_no_cheaper(page, db):
    def look_up(text: str) -> str:
        return text

    options = {"script": None, "tools": [look_up]}
    run_evaluation(db, "whole", **options)
    run_evaluation(db, "thrifty", budget={"max_model_calls": 3}, **options)
    visit(page, "evaluations")
    expect(page.locator(".status")).to_have_text("halted, 1 of 4")
    expect(rows_of(page, "Scores").locator("td:nth-child(7)")).to_have_text(["2", "2"])
    page.get_by_role("button", name="Compare").click()
    expect(rows_of(page, "Price of one item").last.locator("td").nth(1)).to_have_text("0%")


def test_time_is_how_long_it_took(page, db):
    async def slow(request):
        await asyncio.sleep(0.3)
        return "?"

    summed = run_evaluation(db, "side by side", 20, slow).metrics.duration
    visit(page, "evaluation", name="side by side")
    amount, unit = figure(page, "Time").inner_text().split()
    assert 0.3 <= float(amount) / {"ms": 1000, "s": 1}[unit] < summed / 4


def test_side_by_side_are_repeats_that_disagree(page, db):
    asked = Counter()

    def slips_the_second_time(request):
        asked[echoes(request)] += 1
        return "?" if asked[echoes(request)] == 2 else echoes(request)

    run_evaluation(db, "#steady", 1, repeats=3)
    run_evaluation(db, "shaky", 1, slips_the_second_time, repeats=3, concurrency=1)
    visit(page, "comparison", first="#steady", second="shaky")
    expect(part(page, "Scores").get_by_role("columnheader").nth(1)).to_have_text("#steady")
    page.get_by_role("link", name="Side by side").click()
    expect(page.locator("del, ins")).to_have_text(["0", "?"])
    expect(page.locator(".side .facts")).to_contain_text(["#steadyitem 0right 1", "shakyitem 0right 0"])


def test_the_means_of_a_comparison_are_of_the_rows_that_both_have(page, db):
    run_evaluation(db, "all", 8, knows(0, 1, 4, 5, 6, 7))
    run_evaluation(db, "some", 4, knows(0))
    visit(page, "comparison", first="all", second="some")
    expect(page.locator(".estimate b")).to_have_text(["0.500", "0.250", "-0.250"])


def test_wrong_follows_the_chosen_scorer_and_the_form_keeps_its_choices(page, db):
    scorers = {"right": right, "odd": lambda run, target: int(target) % 2}
    for name in ("a", "b", "c"):
        run_evaluation(db, name, script=knows(0, 1), scorers=scorers)
    visit(page, "evaluation", name="a", which="wrong")
    expect(ids(page)).to_have_text(["2", "3"])
    page.get_by_role("link", name="odd", exact=True).click()
    expect(ids(page)).to_have_text(["0", "2"])

    visit(page, "evaluations", scorer="odd")
    expect(page.locator("h1")).to_have_text("Evaluations")
    page.get_by_label("First evaluation").select_option("a")
    run_evaluation(db, "d")
    expect(rows_of(page, "Scores")).to_have_count(4)
    for _ in range(2):
        expect(page.get_by_label("First evaluation")).to_have_value("a")
        expect(page.get_by_label("Second evaluation")).to_have_value("c")
        page.get_by_role("button", name="Compare").click()
        expect(page.locator("h1")).to_have_text("c against a")
        expect(page.locator(".choices [aria-current]")).to_have_text("odd")
        page.go_back()


def test_errors_open_and_items_are_found(page, db):
    def fails_on_one(request):
        if echoes(request) == "1":
            raise ValueError(f"{'Far too long. ' * 25}{MARKUP} The end.")
        return echoes(request)

    def mistakes(run, target):
        return 1 / (int(target) - 2) ** 2

    run_evaluation(db, "e", 12, fails_on_one, scorers=[mistakes])
    visit(page, "evaluations")
    expect(page.locator(".note")).to_contain_text("Where lower is better, that flatters")
    page.get_by_role("link", name="e", exact=True).click()
    expect(page.locator(".note").first).to_contain_text("counts the 1 item without an answer as 0")
    expect(page.get_by_role("link", name="0 or less")).to_be_visible()

    page.get_by_role("link", name="Scorer errors").click()
    expect(ids(page)).to_have_text(["2"])
    expect(page.locator("summary")).to_contain_text("mistakes raised ZeroDivisionError")

    page.get_by_label("Find an item by its id").fill("1")
    page.keyboard.press("Enter")
    expect(ids(page)).to_have_text(["1", "10", "11"])
    whole = page.locator(".expandable .text")
    expect(whole).to_be_hidden()
    page.locator("summary").click()
    expect(whole).to_be_visible()
    expect(whole).to_contain_text(f"{MARKUP} The end.")


def overlap(first, second):
    sides = ("x", "width"), ("y", "height")
    return all(first[at] < second[at] + second[size] and second[at] < first[at] + first[size] for at, size in sides)


def test_every_evaluation_is_on_the_chart_under_its_own_name_or_in_a_note(page, db):
    names = ["a/very/long/path/of/experiments/" + last for last in ("coordinate", "sequential")]
    names += ["市场研究分析师团队法国", "市场研究分析师团队西班牙", "long" * 40, *(f"e{each}" for each in range(10))]
    for index, name in enumerate(names):
        run_evaluation(db, name, 2, knows(*range(index % 3)), Prices(input=1 + index // 5, output=1))
    run_evaluation(db, "free", 2, prices=None)
    visit(page, "evaluations")
    for width in (1280, 420):
        page.set_viewport_size({"width": width, "height": 900})
        page.reload()
        expect(page.locator(".point")).to_have_count(15)
        expect(page.locator(".note")).to_have_text("Not on the chart, having no cost: free.")
        labels = page.locator(".point text")
        assert set(names) <= {*labels.all_text_contents(), *page.locator(".chart-key a").all_text_contents()}
        boxes = labels.evaluate_all(
            "all => all.map(each => each.getBBox()).map(({x, y, width, height}) => ({x, y, width, height}))"
        )
        assert len(boxes) == 15 and not any(overlap(*pair) for pair in combinations(boxes, 2))
        score = page.locator(".estimate").first.bounding_box()
        assert score["x"] + score["width"] < width
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_chart_says_what_is_on_other_pages(page, db, monkeypatch):
    monkeypatch.setattr("teamtape.viewer.evaluations._EVALUATIONS_A_PAGE", 2)
    for name in ("a", "b", "c"):
        run_evaluation(db, name, 1)
    visit(page, "evaluations")
    expect(page.locator(".note")).to_have_text("The chart leaves out the 1 evaluation on other pages.")


def test_large_and_small_scores_can_be_read(page, db):
    scorers = {"#large": lambda run, target: 290_000 + 1000 * int(target), "small": lambda run, target: 0.0003}
    run_evaluation(db, "e", scorers=scorers)
    visit(page, "evaluation", name="e")
    expect(page.locator(".estimate")).to_have_text(["291,500 289,446 to 293,554", "0.000300 0.000300 to 0.000300"])
    expect(rows_of(page, "Items").first.locator(".num")).to_contain_text(["290,000", "0.0003"])
    expect(part(page, "Items").get_by_role("columnheader").nth(4)).to_have_text("#large")
    for row in rows_of(page, "Scores").all():
        assert not overlap(row.locator(".estimate small").bounding_box(), row.locator(".num").bounding_box())


class Shop:
    def __init__(self, row):
        self.cart = []

    def outcome(self):
        return self.cart


def add_to_cart(product: str, run_context: RunContext) -> str:
    run_context.environment.cart.append(product)
    return f"Added {product}."


def shopping(db):
    def wants_rice(request):
        return "Thanks. ###STOP###" if "Rice" in request.messages[-1].content else "Please add Rice."

    customer = Agent(name="customer", model=ScriptedModel(wants_rice, prices=PRICES))
    grader = judge(ScriptedModel([f"All is in the cart. {MARKUP}\nGRADE: PASS"], prices=PRICES), criteria="Polite.")
    clerk = Agent(name="clerk", model=ScriptedModel(prices=PRICES), tools=[add_to_cart], db=db)
    rows = [{"id": "tea", "input": "Please add Tea."}]
    return evaluate(clerk, rows, name="shop", id="id", user=customer, environment=Shop, scorers={"polite": grader})


def test_a_conversation_with_its_outcome_and_its_judge(page, db):
    shopping(db)
    visit(page, "evaluation", name="shop")
    for label, calls in (("Model calls", "4"), ("Judges", "1 callcost"), ("Simulated users", "2 callscost")):
        expect(figure(page, label)).to_contain_text(calls)
    page.get_by_title("See why").click()
    said = ["Please add Tea.", "Added Tea.", "Please add Rice.", "Added Rice.", "Thanks."]
    entries = part(page, "Conversation").locator(".entry")
    expect(entries.locator("> .text")).to_contain_text(said)
    expect(entries.locator("h3")).to_have_text(["User", "clerk", "User", "clerk", "User"])
    expect(entries.get_by_role("link", name="Run")).to_have_count(4)
    expect(entries.nth(3).locator("summary")).to_contain_text("add_to_cart")
    expect(part(page, "Outcome")).to_contain_text('[ "Tea", "Rice" ]')
    expect(part(page, "Scores")).to_contain_text(f"All is in the cart. {MARKUP}")
    page.get_by_role("link", name="The judge's run").click()
    expect(page.locator("h1")).to_contain_text("judge")


def adds(request):
    return str(sum(int(word) for word in request.messages[-1].content.split() if word.isdigit()))


SUMS = [{"id": first, "input": f"Add {first} and 5", "target": first + 5} for first in range(32)]
SOLVERS = {
    "small": ScriptedModel(["10"], id="small", prices=PRICES),
    "large": ScriptedModel(adds, id="large", prices=Prices(input=10, output=10)),
    "dear": ScriptedModel(["0"], id="dear", prices=Prices(input=30, output=30)),
}


def adding_team(db, solver):
    writer = Agent(name="writer", model=ScriptedModel(lambda request: echoes(request).split()[-1], prices=PRICES))
    return Team([Agent(name="solver", model=SOLVERS[solver]), writer], protocol="sequential", db=db)


def search(db, **options):
    def build(solver):
        return adding_team(db, solver)

    return optimize(build, SUMS, name="cheap", id="id", scorer=number(), space={"solver": [*SOLVERS]}, **options)


def test_blame_by_member_down_to_the_fork_that_proves_it(page, db):
    base = evaluate(adding_team(db, "small"), SUMS[:2], name="base", id="id", scorers=[number()])
    report = blame(base, model=SOLVERS["large"])
    visit(page, "evaluation", name="base")
    expect(rows_of(page, "Who is at fault")).to_have_text(
        ["solver1.000 0.342 to 1.0002", "writer0.000 0.000 to 0.6580"]
    )
    page.get_by_role("link", name="solver").click()
    expect(rows_of(page, "Wrong items").locator("summary")).to_have_text([item.reason for item in report.items])
    page.get_by_role("link", name="Side by side").first.click()
    expect(part(page, "Answer").locator("del, ins")).to_have_text(["10", "5"])
    page.go_back()
    page.get_by_role("link", name="The fork").first.click()
    expect(page.locator(".lane").first).to_be_visible()
    assert report.items[0].run_id in page.url
    page.keyboard.press("u")
    expect(page.locator("h1")).to_have_text("Who is at fault in base")


def test_the_fork_of_an_earlier_turn_is_shown_beside_that_turn(site, db):
    def asks_again(messages):
        return "Well?" if len(messages) == 2 else None

    def first_answer(run, target, messages):
        return messages[1].content == str(target)

    solver = Agent(name="solver", model=SOLVERS["small"], db=db)
    base = evaluate(solver, SUMS[:1], name="base", user=asks_again, scorers=[first_answer])
    blame(base, model=SOLVERS["large"])
    [item] = site.read("blame", name="base")["items"]
    assert (item["turn"], [item["source_run_id"]]) == (1, base.items[0].earlier_run_ids)


def test_a_search_with_its_frontier_verdict_and_trials(page, db):
    found = search(db)
    run_evaluation(db, "plain")
    visit(page, "evaluations")
    expect(rows_of(page, "Scores")).to_have_count(1)
    expect(rows_of(page, "Searches")).to_contain_text(["cheapsolver=largebeats the baseline3"])
    page.get_by_role("link", name="cheap").click()
    expect(part(page, "Verdict")).to_contain_text(found.verdict)
    expect(page.locator(".point.frontier text")).to_have_text(["solver=small (baseline)", "solver=large (best)"])
    expect(page.locator(".point:not(.frontier) text")).to_have_text("solver=dear")
    expect(page.locator("polyline.frontier")).to_have_count(1)

    page.get_by_role("link", name="See the held-out rows").click()
    expect(page.locator(".verdict")).to_contain_text("Scores are higher for")
    page.go_back()
    rows_of(page, "Trials").get_by_role("link", name="solver=large").click()
    expect(page.locator(".facts")).to_contain_text("solver=large")
    page.get_by_role("link", name="Run", exact=True).first.click()
    expect(page.locator(".lane").first).to_be_visible()
    page.keyboard.press("u")
    expect(part(page, "Verdict")).to_be_visible()


def test_a_search_that_halted_names_no_winner(page, db):
    search(db, budget={"max_model_calls": 8})
    visit(page, "optimize", name="cheap")
    expect(page.locator(".status")).to_have_text("halted")
    expect(part(page, "Verdict")).to_contain_text("nothing is confirmed")
    expect(part(page, "Trials").locator(".tag")).to_have_text(["baseline"])


def test_a_search_is_listed_before_it_has_findings(page, db, monkeypatch):
    def gives_up(progress):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        search(db, progress=gives_up, concurrency=1)
    monkeypatch.setattr(reports, "LEASE_SECONDS", 0)
    visit(page, "evaluations")
    expect(rows_of(page, "Searches").locator(".status")).to_have_text("interrupted")
    page.get_by_role("link", name="cheap").click()
    expect(page.locator(".note")).to_contain_text("no findings until it ends")
    expect(rows_of(page, "Trials")).to_have_count(1)


class TestFormat1:
    @pytest.fixture
    def db(self, tmp_path):
        released = Path(__file__).parents[1] / "release/tapes/format1/evaluations.db"
        return SqliteDb(shutil.copy(released, tmp_path / "old.db"))

    def test_its_evaluations_open_and_it_is_left_as_it_was(self, page, db, tmp_path):
        before = (tmp_path / "old.db").read_bytes()
        visit(page, "evaluations")
        page.get_by_role("button", name="Compare").click()
        page.locator("h1 a").first.click()
        ids(page).first.get_by_role("link").click()
        expect(part(page, "Input")).to_be_visible()
        assert (tmp_path / "old.db").read_bytes() == before


class TestOnPostgres:
    @pytest.fixture
    def db(self, postgres):
        return postgres.db()

    def test_the_pages_can_be_read(self, site, db):
        run_evaluation(db, "thrifty", 12, knows(0), budget={"max_model_calls": 11})
        wrong = site.read("evaluation", name="thrifty", which="wrong", item="1")
        assert ([item["id"] for item in wrong["items"]], wrong["state"]) == (["1", "10"], "halted")
        assert wrong["seconds"] > 0 and wrong["scores"][0]["mean"] == pytest.approx(1 / 11)
        assert site.read("evaluations")["searches"] == []
