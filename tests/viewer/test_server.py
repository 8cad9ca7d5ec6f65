"""Who may read, and that nobody may write."""

import signal
import socket
from urllib.request import urlopen

import psutil
import pytest

from support import finish_script, start_script
from teamtape import Agent, ConfigurationError, SqliteDb, StorageError
from teamtape.testing import ScriptedModel
from teamtape.viewer import viewing


def test_serve_prints_its_url_listens_on_loopback_and_ends_on_ctrl_c(tmp_path):
    source = """
        import signal, sys, teamtape, teamtape.viewer
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
        teamtape.viewer.serve(teamtape.SqliteDb("missing.db"))
        assert "ray" not in sys.modules
    """
    process = start_script(tmp_path, source)
    try:
        with urlopen(process.stdout.readline().strip()) as response:
            assert b"<title>teamtape</title>" in response.read()
        sockets = psutil.Process(process.pid).net_connections()
        assert [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN] == ["127.0.0.1"]
    finally:
        process.send_signal(signal.SIGINT)
        assert finish_script(process) == ("", "")
    assert not (tmp_path / "missing.db").exists()


@pytest.mark.parametrize("path", ["/", "/main.js", "/api/sessions", f"/{'0' * 32}/api/sessions", "/%E4%B8%AD%FF/"])
def test_nothing_is_served_without_the_token(site, path):
    assert site.request(path)[0] == 403


def test_each_start_has_a_token_of_its_own(site, db):
    with viewing(db) as other:
        assert site.request(f"/{other.split('/')[3]}/")[0] == 403


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9000", 200), ("127.0.0.1", 200), ("example.test", 403), ("localhost.example.test:80", 403), ("", 403)],
)
def test_the_host_header_is_checked(site, host, status):
    assert site.request("", Host=host)[0] == status


def test_it_only_reads(site):
    assert [site.request("api/sessions", method)[0] for method in ("POST", "PUT", "DELETE")] == [405] * 3


def test_only_the_pages_own_files_are_served(site):
    assert [site.request(path)[0] for path in ("main.js", "../server.py", "..%2Fserver.py")] == [200, 404, 404]
    assert site.request(site.address.path.rstrip("/"))[2]["Location"] == site.address.path


@pytest.mark.parametrize(
    ("path", "status", "says"),
    [
        ("nothing", 404, "no such page"),
        ("run", 400, "lacks id="),
        ("run?id=a%00b", 404, "no run"),
        ("session?id=other", 404, "no session 'other'"),
        ("session?id=s&turn=2", 404, "its last is 1"),
        ("session?id=s&page=0", 400, "1 or more"),
        (f"sessions?page={10**30}", 400, "1 or more"),
        ("activity?id=r&pick=x", 404, "no such step"),
        ("diff?id=r", 404, "no fork"),
        ("evaluation?name=x", 404, "no evaluation 'x'"),
        ("evaluation?name=x&which=best", 400, "must be one of"),
    ],
)
def test_a_wrong_address_is_explained(site, db, path, status, says):
    Agent(model=ScriptedModel(), db=db).run("Hi", session_id="s", run_id="r")
    answer = site.request(f"api/{path}")
    assert answer[0] == status and says in answer[1]


def test_an_unchanged_view_is_not_sent_again(site, db):
    agent = Agent(model=ScriptedModel(), db=db)
    agent.run("Hi")
    known = {"If-None-Match": site.request("api/sessions")[2]["ETag"]}
    assert site.request("api/sessions", **known)[0] == 304
    agent.run("Hi")
    assert site.request("api/sessions", **known)[0] == 200


def test_what_cannot_be_served_is_refused_at_the_start(db, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConfigurationError, match="Choose another"):
        viewing(db, taken.getsockname()[1]).__enter__()
    (tmp_path / "notes.txt").write_text("Not a database. " * 100)
    with pytest.raises(StorageError, match="not a SQLite database"):
        viewing(SqliteDb(tmp_path / "notes.txt")).__enter__()
    with pytest.raises(ConfigurationError, match="not a str"):
        viewing("tape.db").__enter__()
