"""Two real Ray nodes on loopback, which see neither the drivers' folders nor their environment."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from stores.postgres_server import free_port
from support import ROOT, finish_script, wait_until

HEAD, WORKER = "127.0.0.2", "127.0.0.3"
RAY = [sys.executable, "-m", "ray.scripts.scripts"]

# A node's Python loads this first. While the flag's file exists, it is a Python without teamtape.
_SITECUSTOMIZE = """
import os, sys

class Uninstalled:
    def find_spec(self, name, path, target=None):
        if name.startswith("teamtape") and os.path.exists(os.path.join(os.path.dirname(__file__), "uninstalled")):
            raise ModuleNotFoundError(f"No module named {name!r}")

sys.meta_path.insert(0, Uninstalled())
"""


@cache
def hiding():
    """The start of a command that runs the rest with one folder looking empty, or None if that cannot be had here."""
    own_mounts = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    command = [*own_mounts, "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"']
    with tempfile.TemporaryDirectory() as folder, suppress(OSError):
        if subprocess.run([*command, folder, "true"], capture_output=True).returncode == 0:
            return command
    return None


class RayCluster:
    def __init__(self):
        # Not under pytest's folder, whose name is too long for Ray's sockets.
        self.folder = Path(tempfile.mkdtemp(prefix="ray-"))
        self.drivers, self.site = self.folder / "drivers", self.folder / "site"
        self.port, self.dashboard_port = free_port(), free_port()
        self._nodes, self._drivers = {}, []
        for folder in (self.drivers, self.site):
            folder.mkdir()
        (self.site / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        # Without this file in its home, the head asks the cloud metadata addresses where it is.
        (self.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.folder),
            "RAY_TMPDIR": str(self.folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # The head reports even that they are off.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(16).hex(),
            "RAY_enable_metrics_collection": "0",
            "RAY_worker_niceness": "0",  # Or else they starve on a busy machine.
            # A dead node is noticed in seconds, and a busy one is still given time to answer.
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "500",
        }

    def start(self):
        dashboard = [
            "--include-dashboard=true",
            "--dashboard-host=127.0.0.1",
            f"--dashboard-port={self.dashboard_port}",
        ]
        self._start_node(HEAD, "--head", f"--port={self.port}", f"--ray-client-server-port={free_port()}", *dashboard)
        self.start_worker()

    def start_worker(self):
        environment = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "PYTHONPATH": str(self.site)}
        self._start_node(WORKER, f"--address={HEAD}:{self.port}", '--resources={"disk": 1}', **environment)

    def _start_node(self, address, *options, **environment):
        options += (f"--node-ip-address={address}", "--num-cpus=2", "--object-store-memory=100000000", "--block")
        options += (f"--dashboard-agent-listen-port={free_port()}", "--min-worker-port=0", "--max-worker-port=0")
        with (log := self.folder / f"{address}.log").open("w") as file:
            node = self._nodes[address] = subprocess.Popen(
                [*hiding(), self.drivers, *RAY, "start", *options],
                cwd=self.folder,
                env=self.environment | environment | {"NODE": address, "PYTHONUNBUFFERED": "1"},
                stdout=file,
                stderr=file,
            )
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, 120)
        assert node.poll() is None, log.read_text()

    def has(self, address):
        return address in self._nodes

    def kill(self, address):
        """Every process of a node at once, as when its machine fails."""
        _kill_tree(self._nodes.pop(address))

    def end_drivers(self):
        while self._drivers:
            _kill_tree(self._drivers.pop())

    def stop(self):
        self.end_drivers()
        for address in reversed(list(self._nodes)):
            self.kill(address)
        shutil.rmtree(self.folder, ignore_errors=True)

    def project(self, files):
        """A driver's folder."""
        folder = Path(tempfile.mkdtemp(dir=self.drivers))
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(textwrap.dedent(text))
        return folder

    def start_driver(self, script, *arguments, **environment):
        """It can import `support`, which reaches the nodes only by mail."""
        shutil.copy(ROOT / "tests" / "support.py", script.parent)
        return self.launch([sys.executable, script, *arguments], script.parent, **environment)

    def launch(self, command, folder, **environment):
        driver = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=self.environment | {"RAY_ADDRESS": f"{HEAD}:{self.port}"} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._drivers.append(driver)
        return driver


def result_of(driver):
    """The JSON that a driver printed last. Ray's own lines may come between."""
    return json.loads([line for line in finish_script(driver)[0].splitlines() if line.startswith("{")][-1])


def node_of(pid):
    return psutil.Process(pid).environ()["NODE"]


def _kill_tree(root):
    doomed = []
    if root.poll() is None:
        doomed = [parent := psutil.Process(root.pid), *parent.children(recursive=True)]
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    root.communicate()
