"""Sessions and runs in real Chromium: what the page says is so, keeps the reader's place, and can be read."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from support import QUESTION, speaker, travel_team, wait_until
from teamtape import Agent, Brief, Compaction, File, Limits, Message, Sequential, Team, Verdict, blame, evaluate, tool
from teamtape.models import ModelReply
from teamtape.testing import ScriptedModel, call

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

NARROW = {"width": 420, "height": 700}
MARKDOWN = """# Plan

**Bold** <b>raw</b> [safe](https://example.com/a) [script](javascript:alert(1)) [near](api/sessions)
![chart](https://example.com/chart.png)

| city | people |
|---|--:|
| Paris | 2.1 |

```python
x = "<i>"
```

3. third
"""


def details(page):
    return page.get_by_role("complementary", name="Details")


def decisions(page):
    return page.locator(".decisions > li")


def row(page, text):
    return page.locator("tbody tr", has_text=text)


def font(locator):
    return locator.evaluate("element => getComputedStyle(element).fontFamily")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def fail(request):
    raise ValueError("No reply.")


@tool(requires_confirmation=True)
def refund(cents: int) -> str:
    return f"Refunded {cents}."


def clerk(db):
    return Agent(name="clerk", model=ScriptedModel([call("refund", cents=900), "Done."]), tools=[refund], db=db)


def in_sequence(members, db, **options):
    return Team(members, protocol="sequential", db=db, **options)


@contextmanager
def under_way(ledger, work, *arguments, **options):
    """The work goes on in the background, and passes its gate at the latest when the block ends."""
    with ThreadPoolExecutor() as pool:
        future = pool.submit(work, *arguments, **options)
        try:
            yield
        finally:
            ledger.open()
    future.result()


def test_a_failed_or_waiting_run_is_found_behind_a_later_answer(page, db):
    Agent(name="clerk", model=ScriptedModel(fail), db=db).run("Broken?", session_id="s", user_id="ann")
    clerk(db).run("Refund me.", session_id="s", user_id="ann")
    Agent(name="clerk", model=ScriptedModel(["It is in Oslo."]), db=db).run("Parcel?", session_id="s", user_id="ann")
    Agent(name="other", model=ScriptedModel(), db=db).run("Hello", user_id="bob")
    page.goto("")
    expect(row(page, "Parcel?").locator(".status, .tag")).to_have_text(["completed", "1 failed", "1 paused"])
    page.get_by_role("link", name="1 failed").click()
    questions = page.locator(".wide > :first-child")
    expect(questions).to_have_text(["Broken?"])

    for name, value, expected in (
        ("Words", "OSLO parcel", ["Parcel?"]),
        ("User", "bob", ["Hello"]),
        ("Team", "clerk", ["Parcel?", "Refund me.", "Broken?"]),
        ("Before", "2001-01-01T00:00", []),
        ("Since", "2001-01-01T00:00", ["Hello", "Parcel?", "Refund me.", "Broken?"]),
    ):
        page.get_by_role("link", name="Clear").click()
        expect(page.get_by_role("link", name="Clear")).to_have_count(0)
        page.get_by_role("form", name="Filters").get_by_label(name).fill(value)
        page.get_by_role("button", name="Search").click()
        expect(page.get_by_role("link", name="Clear")).to_be_visible()
        expect(questions).to_have_text(expected)

    page.get_by_role("link", name="Inbox").click()
    expect(page.get_by_role("article")).to_contain_text([re.compile("Refund me.*user ann.*clerk calls refund")])
    page.get_by_role("article").get_by_role("link").click()
    page.locator(".facts").get_by_role("link", name="ann").click()
    expect(questions).to_have_count(3)


def test_a_rejection_and_a_failed_member_are_not_green_and_their_reasons_are_whole(page, db):
    reason = "Cite the sources. " * 30 + "THE END"

    def writer(brief: Brief) -> str:
        return "Draft"

    def reviewer(brief: Brief) -> Verdict:
        return Verdict(approved=False, feedback=reason)

    def broken(brief: Brief) -> str:
        raise ValueError(reason)

    rejected = in_sequence([writer, reviewer], db, reviewer="reviewer").run("Rejected")
    failed = Team([writer, broken], protocol="broadcast", model=ScriptedModel(["Fine."]), db=db).run("Half")
    Agent(model=ScriptedModel(), db=db).run("Sound")
    page.goto("")
    statuses = page.locator(".status")
    expect(statuses).to_have_text(["completed", "completed · 1 member failed", "completed · rejected"])
    green, *others = statuses.evaluate_all("all => all.map(each => getComputedStyle(each).color)")
    assert green not in others
    for run in (rejected, failed):
        page.goto(f"#/run?id={run.run_id}")
        expect(page.locator(".facts").first).to_contain_text(run.run_id[:8])
        whole = decisions(page).locator(".detail .text", has_text="THE END")
        assert whole.evaluate("element => element.scrollWidth <= element.clientWidth")


def test_a_sessions_row_and_its_turn_show_the_kept_answer(page, db):
    agent = Agent(model=ScriptedModel(), db=db)
    first = agent.run("Hi", session_id="s", run_id="first")
    for _ in range(13):
        agent.continue_run(first, regenerate=True)
    agent.select_run("first")
    agent.continue_run(first, regenerate=True, model=ScriptedModel(fail, id="broken"))
    page.goto("")
    expect(page.locator(".status")).to_have_text("completed")
    expect(page.get_by_role("link", name="Hi")).to_have_attribute("href", re.compile("id=first"))
    page.goto("#/session?id=s")
    expect(page.locator(".attempt", has_text="kept")).to_contain_text("first")


def test_every_ask_of_a_member_is_compared_and_tagged_as_what_it_is(page, db, ledger):
    def writer(brief: Brief) -> str:
        if ledger.is_open("held"):
            ledger.wait_at()
        return "Final" if brief.round > 1 else "Second try" if ledger.is_open("changed") else "Draft"

    def reviewer(brief: Brief) -> Verdict:
        return Verdict(approved=brief.round > 1, feedback="Again.")

    protocol = Sequential(rework_to="writer")
    team = Team([writer, reviewer], reviewer="reviewer", protocol=protocol, limits=Limits(max_rounds=3), db=db)
    first = team.run("Write.")
    ledger.open("changed")
    page.goto(f"#/diff?id={team.continue_run(first, rerun='writer').run_id}")
    asks = page.locator(".member", has_text="writer")
    expect(asks.first.locator("summary")).to_have_text("writer 1 of 2new")
    expect(asks.first.locator("del, ins")).to_have_text(["Draft", "Second try"])
    expect(asks.last.locator("summary")).to_contain_text("2 of 2")

    page.goto(f"#/diff?id={team.continue_run(first, outputs={'writer': 'Mine'}).run_id}")
    expect(asks.locator(".tag", has_text="corrected").first).to_be_visible()

    ledger.open("held")
    with under_way(ledger, team.continue_run, first, rerun="writer", new_run_id="open"):
        page.goto("#/diff?id=open")
        expect(asks.first.locator(".tag")).to_have_text(["unfinished"])
        expect(asks.last).to_contain_text("Not asked yet.")
        expect(page.get_by_text("same text")).to_have_count(0)


def test_the_time_goes_on_during_a_tool_and_silence_is_not_called_a_stop(page, db, ledger, monkeypatch):
    async def wait() -> str:
        await ledger.await_at()
        return "Done."

    with under_way(ledger, Agent(model=ScriptedModel(), tools=[wait], db=db).run, "Hi", run_id="r"):
        page.goto("#/run?id=r")
        for place in (".figures > div", ".budget"):
            expect(page.locator(place, has_text="Time")).to_have_text(re.compile(r"Time[\d.]+ s"))
        monkeypatch.setattr("teamtape.viewer.sessions.LEASE_SECONDS", 0)
        expect(page.locator(".named .status")).to_have_text("not heard from")
        expect(page.locator(".exchange")).to_contain_text("Not heard from for 10 s")
        expect(page.locator("main")).not_to_contain_text(re.compile("process stopped|cut off"))


def test_an_external_tools_hint_asks_for_its_result(page, db):
    @tool(external_execution=True)
    def weigh(parcel: str) -> str: ...

    Agent(model=ScriptedModel(), tools=[weigh], db=db).run("Hi", run_id="r")
    page.goto("#/run?id=r")
    expect(page.locator(".exchange")).to_contain_text("teamtape approve r --result TEXT")


def test_an_update_moves_neither_the_rows_nor_the_selection_nor_the_details(page, db, ledger):
    def quick(brief: Brief) -> str:
        return "Quick words"

    def slow(brief: Brief) -> str:
        ledger.wait_at()
        return "Slow"

    def last(brief: Brief) -> str:
        return "A line.\n" * 40

    inner = in_sequence([slow, Agent(name="after", model=ScriptedModel())], None, name="inner")
    both = Team([inner, quick], name="both", protocol="broadcast", model=ScriptedModel(["Both."]))
    page.set_viewport_size({"width": 1400, "height": 700})
    with under_way(ledger, in_sequence([both, last], db).run, "Go.", run_id="r"):
        page.goto("#/run?id=r")
        said = decisions(page).get_by_text("Quick words")
        expect(page.get_by_role("link", name="slow: function")).to_be_visible()
        said.select_text()
        before, heading = said.bounding_box()["y"], details(page).get_by_role("heading").first.text_content()
    expect(page.locator(".answer")).to_be_visible()
    assert page.evaluate("getSelection().toString()") == "Quick words"
    assert decisions(page).get_by_text("Quick words").first.bounding_box()["y"] == pytest.approx(before, abs=2)
    expect(details(page).get_by_role("heading").first).to_have_text(heading)


def test_what_is_typed_into_an_action_outlives_updates(page, db, ledger):
    offer = "(label) => Object.assign(document.createElement('input'), { ariaLabel: label })"
    source = f"""const offer = {offer};
        export const actionsFor = () => offer("Steering"), stepActions = () => offer("Step");
        export const requirementActions = () => null, offerAsking = () => null;"""
    page.route("**/actions.js", lambda route: route.fulfill(body=source, content_type="text/javascript"))

    def slow(brief: Brief) -> str:
        ledger.wait_at()
        return "Done."

    with under_way(ledger, in_sequence([slow], db).run, "Go.", run_id="r"):
        page.goto("#/run?id=r")
        page.get_by_label("Steering").fill("Shorter")
        page.get_by_label("Step", exact=True).fill("Mine")
    expect(page.locator(".answer")).to_have_text("Done.")
    expect(page.get_by_label("Steering")).to_have_value("Shorter")
    expect(page.locator("input:focus")).to_have_value("Mine")


def test_back_and_a_reload_return_to_the_row(page, db):
    agent = Agent(model=ScriptedModel(["A line.\n" * 20]), db=db)
    for number in range(30):
        agent.run(f"Question {number}.")
    page.set_viewport_size({"width": 1200, "height": 400})
    page.goto("")
    link = page.get_by_role("link", name="Question 1.")
    link.scroll_into_view_if_needed()
    place = link.bounding_box()["y"]
    link.click()
    expect(details(page)).to_be_visible()
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(link).to_be_focused()
        assert link.bounding_box()["y"] == pytest.approx(place, abs=2)


def test_long_names_and_a_narrow_window(page, db):
    names = ["market-research-analyst-france", "market-research-analyst-spain", "市场研究分析师负责法国和西班牙的北部"]
    model = ScriptedModel(["| a | b |\n| 1 | 2 |"])
    team = in_sequence([Agent(name=name) for name in names], db, name="team-" * 12, model=model)
    fork = team.continue_run(team.run("Go.", session_id="s" * 150, user_id="u" * 150), rerun=names[1])
    for size in ({"width": 1280, "height": 800}, NARROW):
        page.set_viewport_size(size)
        for address, heading in (("#/", "Sessions"), ("#/runs", "Runs")):
            page.goto(address)
            expect(page.get_by_role("heading", name=heading)).to_be_visible()
            expect(page.locator(".status").first).to_be_in_viewport(ratio=1)
            assert fits(page)
        page.goto(f"#/run?id={fork.run_id}")
        expect(page.locator(".lane .name")).to_have_count(4)
        whole = "all => all.every(each => each.scrollWidth <= each.clientWidth)"
        assert page.locator(".lane .name").evaluate_all(whole) and fits(page)
    page.locator(".bar.model").first.click()
    expect(details(page).get_by_role("heading", name=names[0])).to_be_in_viewport()
    page.goto(f"#/diff?id={fork.run_id}")
    expect(page.get_by_role("region", name="Timeline").locator("h3")).to_have_text(["Source", "Fork"])
    assert "monospace" in font(page.locator(".pair > .text").first) and fits(page)


def test_one_changed_number_in_a_long_answer_is_all_that_is_marked(page, db):
    long = "".join(f"It sold {number} units. " for number in range(600))
    agent = Agent(model=ScriptedModel([long]), db=db)
    other = ScriptedModel([long.replace(" 300 ", " 301 ")], id="other")
    page.goto(f"#/diff?id={agent.continue_run(agent.run('Sales?'), regenerate=True, model=other).run_id}")
    expect(page.locator("del, ins")).to_have_text(["300", "301"])


def test_markdown_without_html_or_outside_requests(page, db):
    Agent(model=ScriptedModel([MARKDOWN]), db=db).run("Plan?", run_id="r")
    page.goto("#/run?id=r")
    answer = page.locator(".answer")
    expect(answer.locator("h3, strong, td")).to_have_text(["Plan", "Bold", "Paris", "2.1"])
    expect(answer).to_contain_text("<b>raw</b>")
    expect(answer.get_by_role("link")).to_have_text(["safe", "Image: chart"])
    expect(answer.get_by_role("link").first).to_have_attribute("rel", "noopener noreferrer")
    expect(answer.locator("ol")).to_have_attribute("start", "3")
    assert answer.locator("img, b, i").count() == 0 and "monospace" in font(answer.locator("pre"))
    page.get_by_role("link", name="Raw text").click()
    expect(answer.locator("h3")).to_have_count(0)
    assert answer.text_content() == MARKDOWN and "monospace" in font(answer)

    Agent(model=ScriptedModel([">" * 50 + " Deep words"]), db=db).run("Deep?", run_id="deep")
    page.goto("#/run?id=deep")
    expect(answer).to_contain_text("Deep words")


def test_files_later_messages_an_edited_approval_and_reasoning(page, db):
    agent = clerk(db)
    thought = ModelReply(message=Message.of("assistant", "Done.").model_copy(update={"reasoning": "It was due."}))
    agent.model = ScriptedModel(lambda request: thought if len(request.messages) > 3 else call("refund", cents=900))
    paused = agent.run("Refund me.", run_id="r", files=[File(content="12345", name="receipt.txt")])
    agent.send("r", "Only half, please.")
    page.goto("#/run?id=r")
    exchange = page.locator(".exchange")
    expect(exchange).to_contain_text("File: receipt.txt, 5 bytes")
    expect(exchange).to_contain_text("Only half, please.not heard")
    paused.requirements[0].confirm(by="ops", tool_args={"cents": 450})
    agent.continue_run(paused)
    expect(exchange).to_contain_text("AnswerDone.")
    expect(exchange).not_to_contain_text("not heard")
    expect(exchange.locator(".pair small, del, ins")).to_have_text(
        ["The model proposed", "900", "Approved by ops", "450"]
    )
    page.get_by_role("link", name="tool call refund").click()
    expect(details(page)).to_contain_text(re.compile("as edited.*450.*model proposed.*900", re.DOTALL))
    page.get_by_role("link", name="model call").last.click()
    details(page).get_by_text("Reasoning").click()
    expect(details(page).get_by_text("It was due.")).to_be_visible()


def test_a_compaction_opens_its_summary(page, db):
    compaction = Compaction(300, model=ScriptedModel(["In short."], id="summariser"))
    agent = Agent(model=ScriptedModel([" la" * 150]), add_history_to_context=True, compaction=compaction, db=db)
    runs = [agent.run("More.", session_id="s") for _ in range(5)]
    page.goto(f"#/run?id={next(run for run in runs if any(step.kind == 'compact' for step in run.steps)).run_id}")
    decisions(page).get_by_role("link", name="summarise the older part").click()
    expect(details(page).get_by_role("heading", name="compaction")).to_be_visible()
    expect(details(page).locator(".answered")).to_contain_text("In short.")


def test_a_probe_and_a_reused_reply_lead_to_their_source_in_another_session(page, db):
    def is_right(run, target):
        return run.content == target

    model = ScriptedModel(lambda request: "right" if "right" in str(request.messages[-1].content) else speaker(request))
    team = in_sequence([Agent(name="solver"), Agent(name="writer")], db, model=model)
    rows = [{"input": "Go.", "target": "right"}]
    [item] = (done := evaluate(team, rows, name="e", scorers=[is_right])).items
    [again] = evaluate(team, rows, name="again", scorers=[is_right], reuse=True).items
    [cured] = blame(done, fix=lambda step, row: "right").items

    page.goto(f"#/run?id={cured.run_id}")
    page.get_by_role("link", name="Compare with source").click()
    expect(page.locator(".side").first).to_contain_text(re.compile(f"{item.run_id[:8]}.*is_right 0.*targetright"))
    for run_id, place in ((cured.run_id, ".title .facts"), (again.run_id, ".inspector .facts")):
        page.goto(f"#/run?id={run_id}")
        expect(page.locator(".title .facts .id").first).to_have_attribute("title", run_id)
        page.locator(place).get_by_title(item.run_id, exact=True).click()
        expect(page.locator(".title .facts .id").first).to_have_attribute("title", item.run_id)


class TestLive:
    @pytest.fixture(params=["sqlite", "postgres"])
    def db(self, request, db):
        return db if request.param == "sqlite" else request.getfixturevalue("postgres").db()

    @pytest.fixture
    def inline(self, runtime):
        """The viewer's fixture asks for this one, so here it stands for either runtime."""

    def test_a_run_is_followed_to_its_end(self, page, db, ledger):
        async def get_weather(city: str) -> str:
            await ledger.await_at()
            return "Hail."

        with under_way(ledger, travel_team(ScriptedModel(), db, weather=get_weather).run, QUESTION, run_id="r"):
            wait_until(lambda: db.get_run("r"))
            page.goto("#/runs?status=running&q=paris")
            page.get_by_role("link", name=QUESTION).click()
            expect(page.get_by_role("link", name=re.compile("tool call get_weather.*under way"))).to_be_visible()
            expect(page.locator(".named .status")).to_have_text("running")
        expect(page.locator(".answer")).to_contain_text("Hail.")
        expect(page.locator(".named .status")).to_have_text("completed")


def test_an_edited_turn_is_headed_by_the_question_that_was_kept(page, db):
    agent = Agent(model=ScriptedModel(["Fine."]), db=db)
    agent.continue_run(agent.run("Paris", session_id="s"), edit="Tokyo")
    page.goto("#/session?id=s")
    expect(page.get_by_role("article").get_by_role("heading")).to_have_text("Tokyo")
    expect(page.locator(".attempt")).to_contain_text(["Paris", "Tokyo"])


def test_a_waiting_call_shows_what_its_turn_has_already_done(page, db):
    agent = clerk(db)
    paused = agent.run("Refund me.", session_id="s")
    paused.requirements[0].confirm()
    again = agent.continue_run(agent.continue_run(paused), continue_from="last_user")
    for route in ("#/inbox", f"#/run?id={again.run_id}"):
        page.goto(route)
        expect(page.get_by_text(re.compile("Already done.*refund.*900", re.DOTALL))).to_be_visible()
    page.goto(f"#/session?id={agent.fork_session('s')}")
    expect(page.locator(".attempt")).to_have_count(1)
    expect(page.get_by_role("link", name="All 2 runs")).to_have_count(0)
