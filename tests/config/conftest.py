import sys
import textwrap

import pytest

from teamtape import Team


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Write a team's file, and build the team."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(content, name="team.yaml", /, **keywords):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return Team.from_config(tmp_path / name, **keywords)

    return load
