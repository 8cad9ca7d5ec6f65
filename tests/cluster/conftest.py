import pytest

from cluster.ray_cluster import WORKER, RayCluster, hiding
from stores.postgres_server import postgres  # noqa: F401


@pytest.fixture(scope="package")
def _cluster():
    if hiding() is None:
        pytest.skip("the nodes need mounts of their own, which takes Linux and a working `unshare --mount`")
    cluster = RayCluster()
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def cluster(_cluster):
    if not _cluster.has(WORKER):
        _cluster.start_worker()
    yield _cluster
    _cluster.end_drivers()


@pytest.fixture
def head_alone(_cluster):
    if _cluster.has(WORKER):
        _cluster.kill(WORKER)
    yield _cluster
    _cluster.end_drivers()
