import pytest

from stores.postgres_server import postgres  # noqa: F401
from support import http_model, travel_team


@pytest.fixture
def team(inline, server, db):
    return travel_team(http_model(server), db)
