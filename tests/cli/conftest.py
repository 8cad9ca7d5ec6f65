import json
import os
import sys
from dataclasses import dataclass

import pytest

from stores.postgres_server import postgres  # noqa: F401
from teamtape.cli.main import main


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def teamtape(tmp_path, monkeypatch, capsys):
    """The command, called in this process and in an empty folder, with its runs inline."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = dict(os.environ)
    for name in [name for name in before if name.startswith("TEAMTAPE_") or name.endswith("_COLOR")]:
        del os.environ[name]
    os.environ["TEAMTAPE_INLINE"] = "1"

    def command(*words, code=0):
        result = Result(main(words), *capsys.readouterr())
        assert result.code == code, result.err
        return result

    yield command
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def project(teamtape):
    teamtape("init")
