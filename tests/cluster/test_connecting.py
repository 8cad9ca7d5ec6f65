"""What needs no second node."""

import pytest

import teamtape
from teamtape import Agent, ClusterError, ConfigurationError
from teamtape.testing import ScriptedModel


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"detached": True, "inline": True}, "detached=True or inline=True, not both"),
        ({"namespace": "desk"}, "needs detached=True"),
        ({"namespace": "", "detached": True}, "must be a name"),
        ({"replicas": 0}, "replicas=0 must be a whole number"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ConfigurationError, match=message):
        teamtape.connect(**settings)


def test_only_a_detached_driver_ends_detached_actors(inline):
    with pytest.raises(ConfigurationError, match=r"first connect\(detached=True"):
        teamtape.disconnect(end_detached=True)


def test_embedded_ray_says_what_it_lacks_before_anything_is_stored(on_ray, db):
    agent = Agent(name="painter", model=ScriptedModel(), db=db, ray_options={"resources": {"easel": 1}})
    with pytest.raises(ClusterError, match="painter asks for easel=1"):
        agent.run("Paint.")
    assert db.get_sessions() == []


@pytest.mark.parametrize("scheme", ["ray", "http"])
def test_a_driver_off_the_cluster_is_told_to_submit_a_job(scheme):
    with pytest.raises(ClusterError, match=f"starts with {scheme}://.*ray job submit"):
        teamtape.connect(f"{scheme}://127.0.0.1:9")
