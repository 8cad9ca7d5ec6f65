"""A batch's budget is spent on whole items."""

import asyncio

from evaluation.quiz import TRAVEL, cities, words
from support import await_until, http_model
from teamtape import Agent, aevaluate, evaluate

PRICES = {"input": 2.5, "output": 10}


async def test_a_batch_that_meets_only_reservations_waits_for_them(runtime, server, db, ledger):
    async def held(request):
        if len(server.requests) > 1:
            await ledger.await_at()
        return "B"

    agent, rows = Agent(model=http_model(server, prices=PRICES), db=db), words(*map(str, range(20)))
    server.script = ["B"]
    price = (await aevaluate(agent, rows, name="free")).metrics.cost
    server.script = held
    server.requests.clear()
    capped = asyncio.ensure_future(aevaluate(agent, rows, name="capped", budget={"max_cost": 10 * price}))
    await await_until(lambda: len(db.get_runs()) == 40 and len(server.requests) > 1)
    assert len(server.requests) < 20
    ledger.open()
    done = await capped
    assert (done.complete, done.failed, done.metrics.cost) == (True, 0, price)


def test_items_under_way_are_finished_before_others_start(team, server):
    done = evaluate(team, cities(20), name="base", budget={"max_model_calls": 63}, **TRAVEL)
    assert (len(server.requests), done.failures) == (63, {"budget": 1, "unfinished": 9})
    assert done.info.item_price["model_calls"] == 6


def test_a_budget_of_tokens_is_nearly_all_spent_and_hardly_passed(team):
    one = evaluate(team, cities(1), name="one", **TRAVEL).metrics.total_tokens
    done = evaluate(team, cities(9), name="base", budget={"max_tokens": int(5.5 * one)}, **TRAVEL)
    assert (done.total - done.failed, 5.5 * one <= done.metrics.total_tokens < 6 * one) == (5, True)
