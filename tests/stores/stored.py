"""Ways to fill a database, and to see what is really in it."""

import asyncio
import sqlite3
from contextlib import closing

from support import travel_team
from teamtape import SqliteDb
from teamtape.testing import ScriptedModel

TABLES = ("events", "texts", "sessions", "runs", "turns")


def team_on(db, **options):
    return travel_team(ScriptedModel(), db, add_history_to_context=True, **options)


def ask(team, city, session_id="s", **options):
    """The question is long enough to be stored as a text of its own."""
    run = team.run(f"Tell me of {city}{' and so on' * 25}", session_id=session_id, **options)
    run.raise_for_status()
    return run


def fill(team):
    """Session `s`, and `fork` forked from its middle, with every way of going back in them."""
    first = ask(team, "Paris", user_id="ann", session_state={"units": "metric"})
    again = team.continue_run(first, regenerate=True, additional_instructions="Shorter.")
    second = ask(team, "東京")
    team.continue_run(second, regenerate=True, replace_original=False)
    team.select_run(first.run_id)
    team.fork_session("s", new_session_id="fork")
    ask(team, "Lagos", session_state={"mood": "Secretive"})
    team.continue_run(run_id=again.run_id, session_id="fork", rerun="weather-agent")
    team.continue_run(run_id=second.run_id, session_id="fork", input="And Oslo?")


def shown(db, session_id):
    """All that a reader can learn of a session."""
    session = db.get_session(session_id)
    return session and (session.model_dump(), [turn.model_dump() for turn in db.get_turns(session_id)])


def sql(db, statement):
    """Run a statement as an administrator would, with the database's own driver."""
    statement = statement.replace("{t}", db._location.table)
    if isinstance(db, SqliteDb):
        with closing(sqlite3.connect(db.db_file, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()

    async def fetch():
        import asyncpg

        connection = await asyncpg.connect(db._location.target)
        try:
            return [tuple(row) for row in await connection.fetch(statement)]
        finally:
            await connection.close()

    return asyncio.run(fetch())


def contents(db, tables=TABLES):
    return {table: sorted(sql(db, f"SELECT * FROM {{t}}_{table}"), key=repr) for table in tables}


def holds(db, word):
    return word in repr(contents(db))


def is_empty(db):
    return not any(contents(db).values())
