"""A real PostgreSQL server on loopback, started from the programs on this machine.

For a folder of tests, import the fixture in its conftest.py: `from stores.postgres_server import postgres`.
"""

import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import wait_until
from teamtape import PostgresDb

PASSWORD = "hunter2-pg"


def programs():
    """The folder of the server's programs, or None. Debian keeps them off the PATH."""
    on_path = [Path(found).resolve()] if (found := shutil.which("initdb")) else []
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: -float(path.parts[-3]))
    return next((path.parent for path in on_path + versions if path.with_name("postgres").exists()), None)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class PostgresServer:
    def __init__(self, fsync="off"):
        self._fsync = fsync
        self.port = free_port()
        self.url = f"postgresql://tape:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self._tables = itertools.count()
        # Not under pytest's folder, which another user cannot enter.
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        self._user = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)

    def __enter__(self):
        (self._folder / "password").write_text(PASSWORD)
        (self._folder / "password").chmod(0o644)
        options = ["-U", "tape", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "--no-locale", "--no-sync"]
        self._run("initdb", "-D", "data", *options)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def _run(self, program, *arguments, check=True):
        command = [programs() / program, *arguments]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, **self._user)
        assert not check or done.returncode == 0, done.stderr
        return done

    def start(self):
        options = ["-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-c", f"fsync={self._fsync}"]
        with (self._folder / "log").open("a") as log:
            command = [programs() / "postgres", "-D", "data", *options]
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log, **self._user)
        wait_until(self._is_ready)

    def _is_ready(self):
        assert self._process.poll() is None, self.log()
        return self._run("pg_isready", "-h", "127.0.0.1", "-p", str(self.port), check=False).returncode == 0

    def stop(self):
        """At once, as in a crash: connections break, and the next start replays the write-ahead log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def log(self):
        return (self._folder / "log").read_text()

    def new_table(self):
        return f"tape{next(self._tables)}"

    def db(self, **options):
        """An empty tape."""
        return PostgresDb(self.url, session_table=self.new_table(), **options)


@pytest.fixture(scope="session")
def postgres():
    pytest.importorskip("asyncpg")
    if programs() is None:
        pytest.skip("PostgreSQL's server programs (initdb, postgres) are not installed")
    with PostgresServer() as server:
        yield server


@pytest.fixture
def pgbouncer(postgres):
    """Its address. It has two server connections, and passes them around after each transaction."""
    if (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")) is None:
        pytest.skip("pgbouncer is not installed")
    folder, port = postgres._folder, free_port()
    settings = {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": "", "auth_file": folder / "users"}
    settings |= {
        "auth_type": "scram-sha-256",
        "pool_mode": "transaction",
        "default_pool_size": 2,
        "server_round_robin": 1,
    }
    lines = ["[databases]", f"postgres = host=127.0.0.1 port={postgres.port}", "[pgbouncer]"]
    (folder / "pgbouncer.ini").write_text("\n".join(lines + [f"{name} = {value}" for name, value in settings.items()]))
    (folder / "users").write_text(f'"tape" "{PASSWORD}"\n')
    with subprocess.Popen([program, "-q", "pgbouncer.ini"], cwd=folder, **postgres._user) as process:
        try:
            wait_until(
                lambda: postgres._run("pg_isready", "-h", "127.0.0.1", "-p", str(port), check=False).returncode == 0
            )
            yield postgres.url.replace(str(postgres.port), str(port))
        finally:
            process.kill()
