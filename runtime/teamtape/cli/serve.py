"""`serve`: a team behind HTTP."""

import os
import signal
from contextlib import suppress
from typing import Annotated

from teamtape.blocking import wait
from teamtape.cli.options import PermissionOption, UsageError, Word, argument, flag
from teamtape.cli.work import Work
from teamtape.team.calls import warm_up
from teamtape.team.connection import adjust

_KEY = "TEAMTAPE_API_KEY"
_REPEATS = "Regenerate the answer when a chat completion is sent again."
_APPROVE = "Let callers settle requirements and correct outputs."


def serve(
    work: Work,
    named: Annotated[Word, argument("[TEAM]", "The team, as for --team.")] = None,
    host: Annotated[str, flag("--host ADDRESS", f"Anything but loopback needs a key in {_KEY}.")] = "127.0.0.1",
    port: Annotated[int, flag("--port N", "0 takes a free one.", min=0, max=65535)] = 8000,
    permission: PermissionOption = None,
    may_approve: Annotated[bool, flag("--may-approve", _APPROVE)] = False,
    regenerate_repeats: Annotated[bool, flag("--regenerate-repeats", _REPEATS)] = False,
    drain_seconds: Annotated[float, flag("--drain-seconds N", "How long calls may finish after SIGTERM.")] = 15,
    keep_alive_seconds: Annotated[float, flag("--keep-alive-seconds N", "The longest that a stream is silent.")] = 15,
    max_body_bytes: Annotated[int, flag("--max-body-bytes N", "The largest request.", min=1)] = 32_000_000,
    max_in_flight: Annotated[int | None, flag("--max-in-flight N", "Runs at once, as for connect().", min=1)] = None,
    max_queued: Annotated[int | None, flag("--max-queued N", "Runs that may wait, before 429.", min=0)] = None,
) -> None:
    """Serve a team over HTTP, with an API for OpenAI's clients too."""
    from teamtape.descriptors import allow_many_files
    from teamtape.server.access import Caller, on_loopback, with_key
    from teamtape.server.app import create_app
    from teamtape.server.hosting import is_loopback, listen, uvicorn_server

    key = os.environ.get(_KEY)
    if key is not None and not key.strip():
        raise UsageError(f"{_KEY} is set, and empty. Give it a key, or unset it.")
    if key is None and not is_loopback(host):
        raise UsageError(f"Anybody who reaches {host} could use the team. Set a key in {_KEY}, or use 127.0.0.1.")
    work.target.team_option = named or work.target.team_option
    team, caller = work.target.team, Caller(permissions=permission or (), may_approve=may_approve)
    app = create_app(
        [team],
        authenticate=with_key(key.strip(), caller) if key else on_loopback(caller),
        drain_seconds=drain_seconds,
        keep_alive_seconds=keep_alive_seconds,
        max_body_bytes=max_body_bytes,
        regenerate_repeats=regenerate_repeats,
    )
    limits = {"max_in_flight": max_in_flight, "max_queued": max_queued}
    allow_many_files()
    with listen(host, port) as listening:
        adjust(**{name: limit for name, limit in limits.items() if limit is not None})
        wait(warm_up(team))  # In the lifespan, uvicorn would report a missing key with a traceback.
        url = f"http://{f'[{host}]' if ':' in host else host}:{listening.getsockname()[1]}"
        work.out.note(f"Serving {team.name} until Ctrl-C. Its routes are at {url}/docs")
        work.out.result({"url": url}, url)
        # uvicorn raises the signal again once it has stopped. Then the actors are still to be closed.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            uvicorn_server(app, lifespan="on").run([listening])
