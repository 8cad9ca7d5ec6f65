"""What `blame` and `optimize` found."""

import time
from collections import defaultdict

from starlette.exceptions import HTTPException

from teamtape.schema.base import Json
from teamtape.stores import evaluations as stored
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import Heading, Item
from teamtape.stores.reports import Report, read_reports
from teamtape.stores.rows import LEASE_SECONDS
from teamtape.viewer.query import Query, snippet

_ROWS_A_PAGE = 50


def is_live(heading: Heading, live: set[str]) -> bool:
    """Between two runs, as while a scorer works, only its latest write shows that it goes on."""
    return heading.batch in live or time.time() - heading.updated_at < LEASE_SECONDS


async def page_instead(db: Db, name: str) -> Json:
    """A trial's run names its search as its evaluation, and a probe names its blame. Each has a page of its own."""
    if not (headings := await stored.read_headings(db, [name])):
        return {"page": "search", "name": name} if name in await _trials(db) else None
    whole = headings[0].part_of
    if whole is None or not await stored.read_headings(db, [whole]):
        return None
    report = next((each for each in await read_reports(db, "blame", whole) if each.name.startswith(f"{name}/")), None)
    return {"page": "blame", "name": whole, "report": report.name} if report else {"page": "evaluation", "name": whole}


async def list_blames(db: Db, evaluation: str) -> list[Json]:
    return [_blame(report) for report in await read_reports(db, "blame", evaluation)]


def _blame(report: Report) -> dict[str, Json]:
    body = report.body
    examined = [item for item in body["items"] if item["finished"]]
    return {name: body[name] for name in ("evaluation", "scorer", "complete", "notes", "metrics", "other_metrics")} | {
        "report": report.name,
        "updated_at": report.updated_at,
        "members": [share | {"name": name} for name, share in body["members"].items()],
        "wrong": len(body["items"]),
        "examined": len(examined),
        "nobody": sum(item["member"] is None for item in examined),
    }


async def blame_view(db: Db, query: Query) -> Json:
    """The latest for the evaluation `name`, unless `report` names another."""
    name, wanted, member = query.text("name"), query.optional("report"), query.optional("member")
    report = next((each for each in await read_reports(db, "blame", name) if wanted in (None, each.name)), None)
    if report is None:
        raise HTTPException(404, f"There is no such blame of {name!r}. teamtape blame makes one.")
    page, items = query.page(_ROWS_A_PAGE), [item for item in report.body["items"] if member in (None, item["member"])]
    some, headings = items[page.offset : page.offset + page.size], await stored.read_headings(db, [name])
    rows = await stored.read_items_of(db, headings[0].key, [item["id"] for item in some]) if headings else []
    by_place = {(row.id, row.repeat): row for row in rows}
    return _blame(report) | {
        "repeats": headings[0].repeats if headings else 1,
        "page": page.of(len(items)),
        "items": [_blamed(item, by_place.get((item["id"], item["repeat"]))) for item in some],
    }


def _blamed(item: dict[str, Json], row: Item | None) -> Json:
    """In a conversation, the fork belongs beside the turn that it changed, which need not be the last."""
    turns = dict(enumerate(row.earlier_run_ids, 1)) if row else {}
    return item | {"input": row and snippet(row.input), "source_run_id": turns.get(item["turn"], item["source_run_id"])}


async def _trials(db: Db) -> dict[str, list[Heading]]:
    """By search, oldest first. A search has trials from its start, and a report only once it has stopped."""
    trials: defaultdict[str, list[Heading]] = defaultdict(list)
    for trial in await stored.read_trials(db):
        trials[trial.part_of or ""].append(trial)
    return dict(trials)


async def list_searches(db: Db, live: set[str]) -> list[Json]:
    reports = {report.subject: report for report in await read_reports(db, "optimize")}
    return [_search(name, trials, reports.get(name), live) for name, trials in reversed((await _trials(db)).items())]


def _search(name: str, trials: list[Heading], report: Report | None, live: set[str]) -> dict[str, Json]:
    body = report.body if report else {}
    newer = [trial for trial in trials if report is None or trial.updated_at > report.updated_at]
    if body.get("complete"):
        state = "complete"
    elif name in live or any(is_live(trial, live) for trial in newer):
        state = "running"
    else:
        state = "halted" if report else "interrupted"
    return {
        "name": name,
        "state": state,
        "created_at": trials[0].created_at,
        "candidates": len(body.get("trials") or [each for each in trials if not each.name.endswith("/holdout")]),
        "scorer": body.get("scorer"),
        "best": body["trials"][0]["label"] if state == "complete" else None,
        "confirmed": body.get("confirmed", False),
        "verdict": None if state == "running" else body.get("verdict"),
    }


async def search_view(db: Db, query: Query) -> Json:
    name = query.text("name")
    if not (headings := (await _trials(db)).get(name)):
        raise HTTPException(404, f"There is no search {name!r}. teamtape optimize makes one.")
    report = next(iter(await read_reports(db, "optimize", name)), None)
    view = _search(name, headings, report, await stored.read_live_batches(db))
    names = [heading.name for heading in headings]
    if report is None:
        return view | {"trials": None, "started": names}
    body = report.body
    baseline = next((trial for trial in body["trials"] if trial["settings"] == body["baseline"]), body["trials"][0])
    best = body["trials"][0] if view["state"] == "complete" else None
    trials = [
        {key: value for key, value in trial.items() if key != "settings"}
        | {"best": trial is best, "baseline": trial is baseline, "started": trial["name"] in names}
        for trial in body["trials"]
    ]
    held_out = [f"{trial['name']}/holdout" for trial in (baseline, best)] if best and body["confirmation"] else None
    figures = {key: body[key] for key in ("cost_weight", "metrics", "grid", "notes")}
    return view | figures | {"trials": trials, "held_out": held_out}


async def settings_of(db: Db, heading: Heading) -> str | None:
    """A trial's, in words."""
    reports = await read_reports(db, "optimize", heading.part_of) if heading.part_of else []
    name = heading.name.removesuffix("/holdout")
    return next((trial["label"] for each in reports for trial in each.body["trials"] if trial["name"] == name), None)
