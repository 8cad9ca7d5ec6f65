"""The page, in real Chromium."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import QUESTION, WEATHER, travel_team
from teamtape import Agent, Brief, Image, Limits, Prices, Sequential, Team, Verdict, evaluate, tool
from teamtape.testing import ScriptedModel, call
from teamtape.viewer import viewing

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror=console.log(1)><b>bold</b></script>"


def part(page, name):
    return page.get_by_role("region", name=name, exact=True)


def details(page):
    return page.get_by_role("complementary", name="Details")


def style(locator, name):
    return locator.evaluate("(element, name) => getComputedStyle(element)[name]", name)


def test_from_the_sessions_to_a_request_and_a_fork_beside_its_source(page, db):
    team = travel_team(ScriptedModel(), db)
    first = team.run(QUESTION, session_id="trip")
    team.continue_run(first, regenerate=True, additional_instructions="只说天气。")
    page.goto("")
    page.get_by_role("link", name="trip").click()
    page.locator(".tree ul").get_by_role("link", name="regeneration").click()

    expect(page.locator(".lane .name")).to_have_text(["travel-team", "weather-agent", "population-agent"])
    reused, paid = page.locator(".bar.model.reused"), page.locator(".bar.model:not(.reused)")
    assert (reused.count(), paid.count()) == (5, 1)
    assert "gradient" in style(reused.first, "backgroundImage") and style(paid, "backgroundImage") == "none"
    assert all(bar.bounding_box()["x"] < paid.bounding_box()["x"] for bar in reused.all())
    expect(details(page).locator(".sent .message").last).to_contain_text("只说天气。")

    page.get_by_role("link", name="weather-agent: model call").last.click()
    expect(details(page).locator(".sent .message").first).to_contain_text("You are weather-agent.")
    expect(details(page).locator(".answered")).to_contain_text(WEATHER)

    page.get_by_role("link", name="Compare with source").click()
    expect(page.locator(".saving")).to_contain_text("Saved 5 of 6 model calls, 2 tool calls")
    expect(part(page, "Answer").locator("ins")).to_have_text(" [steered: 只说天气。]")


def test_by_keyboard_alone(page, db):
    team = travel_team(ScriptedModel(), db)
    team.continue_run(team.run(QUESTION, session_id="trip", run_id="first"), rerun="weather-agent")

    def press(keys, then_shown):
        for key in keys.split():
            page.keyboard.press(key)
        expect(then_shown).to_be_visible()

    page.goto("")
    expect(page.get_by_role("link", name="trip")).to_be_visible()
    press("j Enter", page.get_by_role("heading", name="Session trip"))
    press("j j Enter", page.get_by_role("link", name="Compare with source"))
    press("t ArrowDown", details(page).get_by_role("heading", name="weather-agent · model call"))
    press("ArrowLeft", details(page).get_by_role("heading", name="weather-agent · tool call"))
    expect(page.locator(":focus")).to_have_attribute("aria-current", "true")
    press("i", page.locator(".inspector:focus"))
    press("d", page.get_by_role("heading", name="A fork beside its source"))
    press("u", details(page))
    press("/ f i r Enter", page.get_by_role("heading", name="Ids that start with “fir”"))
    press("Tab Enter", page.locator(".status.regenerated").first)


def test_a_long_session_is_turned_page_by_page(page, db):
    agent = Agent(model=ScriptedModel(), db=db)
    for number in range(1, 23):
        agent.run(f"Question {number}", session_id="long")
    page.goto("#/session?id=long")
    expect(page.get_by_role("article")).to_have_count(20)
    page.keyboard.press("]")
    expect(page.locator("article h2")).to_have_text(["Question 2", "Question 1"])
    page.get_by_label("Go to turn").fill("17")
    page.keyboard.press("Enter")
    expect(page.locator("article h2")).to_have_text(["Question 17"])


def test_decisions_with_reasons_and_budgets_against_use(page, db):
    def writer(brief: Brief) -> str:
        return f"Draft {brief.round}"

    def reviewer(brief: Brief) -> Verdict:
        return Verdict(approved=False, feedback="Cite the sources.")

    protocol, limits = Sequential(rework_to="writer"), Limits(max_rounds=2)
    run = Team(members=[writer, reviewer], reviewer="reviewer", protocol=protocol, limits=limits, db=db).run("Write.")
    page.goto(f"#/run?id={run.run_id}")
    decisions = part(page, "Decisions").get_by_role("listitem")
    expect(decisions).to_contain_text([step.reason for step in run.steps])
    expect(decisions.filter(has_text="review by")).to_contain_text([re.compile("Cite the sources.*rejected")] * 2)
    expect(part(page, "Budgets").locator(".spent")).to_have_text("Rounds2 of 2")
    expect(page.locator(".legend > span")).to_have_text(["function", "stopped"])
    decisions.get_by_role("link", name="writer").last.click()
    expect(details(page)).to_contain_text("Feedback to addressCite the sources.")


def test_a_run_under_way_updates_and_keeps_the_readers_place(page, db, ledger):
    @tool(requires_confirmation=True)
    async def get_weather(city: str) -> str:
        await ledger.await_at()
        return "Hail."

    page.goto("")
    expect(page.locator("main")).to_contain_text("Nothing is on this tape yet.")
    team = travel_team(ScriptedModel(), db, weather=get_weather)
    paused = team.run(QUESTION)
    page.get_by_role("link", name=QUESTION).click()
    expect(page.locator(".exchange")).to_contain_text("confirmation weather-agent calls get_weather")
    expect(page.locator(".exchange")).to_contain_text(f"teamtape approve {paused.run_id[:8]}")
    page.get_by_role("link", name="travel-team: model call").click()
    expect(details(page).get_by_role("heading", name="travel-team · model call")).to_be_visible()
    details(page).get_by_role("group").locator("summary").press("Enter")

    paused.requirements[0].confirm(by="ops")
    with ThreadPoolExecutor() as pool:
        pool.submit(team.continue_run, paused)
        try:
            expect(page.get_by_role("link", name=re.compile("tool call get_weather.*under way"))).to_be_visible()
            expect(page.locator(".named .status")).to_have_text("running")
        finally:
            ledger.open()
    expect(page.locator(".answer")).to_contain_text("Hail.")
    expect(page.locator(".exchange")).not_to_contain_text("teamtape approve")
    expect(page.locator("details[open] > summary:focus")).to_have_text("delegate_task_to_member")
    page.get_by_role("link", name="wait for a person").click()
    expect(details(page)).to_contain_text("confirmed by ops")


def test_text_stays_text(page, site, db):
    def look_up(word: str) -> str:
        raise ValueError(word)

    agent = Agent(model=ScriptedModel([call("look_up", word=MARKUP), MARKUP]), tools=[look_up], db=db)
    picture = f"http://localhost:{site.address.port}/picture.png"
    question = f"{MARKUP}\x1b[0m \u202e001\n\tשלום"
    first = agent.run(question, session_id="<b>#&?%</b>", user_id="<b>u</b>", images=[Image(url=picture)])
    fork = agent.continue_run(first, regenerate=True, additional_instructions=MARKUP)
    page.goto("")
    for link in ("<b>#&?%</b>", fork.run_id[:8], "Compare with source", fork.run_id[:8]):
        page.get_by_role("link", name=link).first.click()
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img, main script, main b:text-is('bold')").count() == 0
    expect(details(page)).to_contain_text(f"Image: {picture}")
    assert page.locator(".exchange .text").first.text_content() == f"{MARKUP}\\x1b[0m \\u202e001\n\tשלום"


def test_a_decision_opens_its_failed_call_from_the_start_and_in_sight(page, db):
    def lead(request):
        if request.messages[-1].role == "tool":
            raise ValueError("No reply.")
        return call("delegate_task_to_member", member_id="writer", task="Go.")

    members = [Agent(name="writer", model=ScriptedModel())]
    run = Team(name="desk", members=members, model=ScriptedModel(lead), instructions="Line.\n" * 100, db=db).run("Hi")
    page.set_viewport_size({"width": 700, "height": 500})
    page.goto(f"#/run?id={run.run_id}")
    asks = part(page, "Decisions").get_by_role("link", name="desk")
    asks.first.click()
    expect(details(page).locator(".answered")).to_be_visible()
    details(page).evaluate("element => element.scrollTo(0, 500)")
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    asks.last.click()
    expect(details(page).get_by_text("No reply.")).to_be_in_viewport()


def test_forks_stay_readable_in_little_room(page, db):
    team = travel_team(ScriptedModel(), db)
    fork = team.continue_run(team.run(QUESTION, session_id="trip"), rerun="weather-agent")
    page.set_viewport_size({"width": 400, "height": 800})
    page.goto("#/session?id=trip")
    label, status = (page.locator(".attempt").last.locator(name).bounding_box() for name in (".tag", ".status"))
    assert label["y"] + label["height"] <= status["y"]

    page.goto(f"#/diff?id={fork.run_id}")
    assert page.locator(".track").last.bounding_box()["width"] > 200
    whole_or_hidden = """labels => labels.every(label => {
        const [own, room] = [label, label.parentElement].map(each => each.getBoundingClientRect());
        return own.right <= room.right + 1 || own.top >= room.bottom - 1;
    })"""
    assert page.locator(".tick span").evaluate_all(whole_or_hidden)
    assert page.evaluate("document.documentElement.scrollWidth") <= 400

    # A fork of one second, whose source took a minute.
    bars = [
        {"kind": "model", "start": 0, "end": 60, "reused": True},
        {"kind": "run", "start": 100, "end": 101, "reused": False},
        {"kind": "model", "start": 100, "end": 101, "reused": False},
    ]
    assert 0.7 < page.evaluate("async bars => (await import('./scale.js')).scaleOf(bars).place(100)", bars) < 0.85


def test_light_and_dark(page, db):
    run = Agent(model=ScriptedModel(), db=db).run("北京的天气怎么样？")
    page.goto(f"#/run?id={run.run_id}")
    brightness = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours = [style(page.locator(".exchange"), name) for name in ("backgroundColor", "color")]
        brightness[scheme] = [round(int(re.findall(r"\d+", colour)[1]) / 255) for colour in colours]
    assert brightness == {"light": [1, 0], "dark": [0, 1]}


def test_long_text_is_folded_and_never_widens_the_page(page, db):
    run = Agent(model=ScriptedModel(["长" * 3000 + "end"]), db=db).run("x" * 1000)
    page.set_viewport_size({"width": 700, "height": 900})
    page.goto(f"#/run?id={run.run_id}")
    expect(page.locator(".answer:visible")).to_have_text(re.compile("长…$"))
    page.locator(".exchange").get_by_text("All 3,003 characters").click()
    expect(page.locator(".answer:visible")).to_have_text(re.compile("长end$"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 700


def adds_up_to(most):
    def script(request):
        result = sum(map(int, request.messages[-1].content.split("+")))
        return str(result) if result <= most else "?"

    return script


def test_evaluations_down_to_the_runs_of_an_item(page, db):
    rows = [{"id": number, "q": f"{number}+1", "a": str(number + 1)} for number in range(4)]
    options = {"id": "id", "input": "q", "target": "a", "scorers": {"right": lambda run, target: run.content == target}}
    for name, price, most in (("cheap", 1, 1), ("dear", 50, 3)):
        model = ScriptedModel(adds_up_to(most), prices=Prices(input=price, output=price))
        evaluate(Agent(model=model, db=db), rows, name=name, **options)
    page.goto("#/evaluations")
    expect(page.locator(".estimate")).to_have_text(["0.750 0.301 to 0.954", "0.250 0.046 to 0.699"])
    cheap, dear = (page.locator(".point", has_text=name).locator("circle").bounding_box() for name in ("cheap", "dear"))
    assert dear["x"] > cheap["x"] and dear["y"] < cheap["y"]
    page.set_viewport_size({"width": 400, "height": 900})
    page.reload()
    assert page.locator(".point text").first.bounding_box()["height"] > 10

    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".verdict")).to_contain_text("The data cannot tell dear from cheap")
    disagreements = part(page, "Items on which they disagree").locator("tbody tr")
    expect(disagreements).to_contain_text(["1+1", "2+1"])
    disagreements.first.get_by_role("link", name="Side by side").click()
    expect(page.locator("del, ins")).to_have_text(["?", "2"])
    page.go_back()
    disagreements.last.get_by_role("link", name="?").click()
    expect(details(page)).to_contain_text("2+1")
    page.keyboard.press("u")
    page.get_by_role("link", name="Wrong").click()
    expect(part(page, "Items").locator("tbody tr")).to_have_count(3)


def test_the_page_says_when_the_viewer_has_stopped(browser, inline, db):
    Agent(model=ScriptedModel(), db=db).run("Hi", session_id="kept")
    page = browser.new_page()
    with viewing(db) as url:
        page.goto(url)
        expect(page.get_by_role("link", name="kept")).to_be_visible()
    expect(page.get_by_role("status")).to_contain_text("The viewer has stopped")
    expect(page.get_by_role("link", name="kept")).to_be_visible()
    page.close()
