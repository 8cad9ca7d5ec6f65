import contextlib

import pytest

from server.serving import Client, running, users
from stores.postgres_server import postgres  # noqa: F401
from teamtape.server import create_app


@pytest.fixture
def serve():
    """Serves teams on a port, for the users of `serving.py` unless told otherwise, and gives a client for Ann."""
    with contextlib.ExitStack() as stack:

        def start(*teams, app=None, **options):
            url = stack.enter_context(
                running(app or create_app(teams, **{"authenticate": users, "drain_seconds": 0.1} | options))
            )
            return stack.enter_context(Client(url))

        yield start
