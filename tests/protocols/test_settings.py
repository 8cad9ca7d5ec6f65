"""Protocols are chosen by name, take plain data, and refuse what cannot work before anything is paid for."""

import pytest

from protocols.cases import CASES, QUESTION
from protocols.members import member
from teamtape import ConfigurationError, Hierarchical, Retry, Sequential, Team
from teamtape.protocols import END, Broadcast, Context, Debate, Edge, Graph, Handoff, Router, Tasks
from teamtape.protocols.registry import BUILT_IN


def team(protocol, reviewer="judge"):
    return Team([member("writer"), member("judge", True), member("editor")], reviewer=reviewer, protocol=protocol)


def test_every_built_in_protocol_is_in_the_conformance_suite():
    assert set(BUILT_IN) < set(CASES)


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "graph"])
def test_a_name_in_any_case_selects_a_protocol(name):
    assert team(name.upper()).protocol == BUILT_IN[name]()


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_routes_begin_at_the_start_and_lead_to_a_finish(name):
    built = CASES[name].build()
    routes = built.protocol.check(built.roster(has_model=True))
    assert routes[0].when.startswith("at the start")
    assert any("finish" in route.then for route in routes)


def test_plain_data_means_the_same_as_objects():
    assert Sequential({"times": "2", "then": "SKIP"}, context={"sees": ["a"]}) == Sequential(
        Retry(times=2, then="skip"), context=Context(("a",))
    )
    assert Graph([{"from": "a", "to": "END", "max_times": "1"}]) == Graph([Edge(member("a"), END, max_times=1)])


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: Sequential(rework="writer"), "Did you mean 'rework_to'"),
        (lambda: Sequential(on_failure="skp"), "Did you mean 'skip'"),
        (lambda: Sequential(on_failure={"tims": 2}), "Did you mean 'times'"),
        (lambda: Sequential(on_failure={"times": 2, "with_eror": True}), "Did you mean 'with_error'"),
        (lambda: Sequential(context="writer"), "unless it is a list of members"),
        (lambda: Sequential(context=5), "A context is"),
        (lambda: Context(max_chars=0), "at least 1"),
        (lambda: Retry(times=-1), "at least 0"),
        (lambda: Retry(times=True), "whole number"),
        (lambda: Retry(model="gpt-5.4"), "must be a model"),
        (lambda: Hierarchical(supervisor="boss"), "an Agent or a function"),
        (lambda: Router(must_route="no"), "True or False"),
        (lambda: Tasks(max_stalls=0), "at least 1"),
        (lambda: Handoff(edges=["a"]), "must be a dict"),
        (lambda: Debate(ties="coin"), "first, leader, abort"),
        (lambda: Debate(key="answer"), "must be a function"),
        (lambda: Graph(["a"]), "An edge is"),
        (lambda: Graph([{"from": "a"}]), "needs a source and a target"),
        (lambda: Edge(["a", "b"], "c", contains="x"), "cannot have a condition"),
        (lambda: Edge("a", END, when="failed"), "A failure is no answer"),
        (lambda: team("graph"), "needs a list of edges"),
        (lambda: team(Sequential(rework_to="writter")), "Did you mean 'writer'"),
        (lambda: team(Sequential(rework_to="editor")), "before the reviewer"),
        (lambda: team(Sequential(rework_to="writer"), reviewer=None), "needs a reviewer"),
        (lambda: team(Sequential(on_failure={"ghost": "skip"})), "cannot name 'ghost'"),
        (lambda: team(Sequential(context={"ghost": "latest"})), "cannot name 'ghost'"),
        (lambda: team(Sequential(context=["ghost"])), "cannot name 'ghost'"),
        (lambda: team(Broadcast(min_successes=3)), "only 2 can answer"),
        (lambda: team(Handoff({"writer": ["judge"]})), "cannot name 'judge'"),
        (lambda: team(Handoff({"writer": ["writer"]})), "cannot pass to itself"),
        (lambda: team(Handoff(start="ghost")), "cannot name 'ghost'"),
        (lambda: Team([member("a")], protocol="debate"), "needs 2 members"),
        (lambda: Team([member("a")], reviewer="a", protocol="sequential"), "other than the reviewer"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(make, why):
    with pytest.raises(ConfigurationError, match=why):
        make()


@pytest.mark.parametrize(
    "protocol", ["coordinate", "hierarchical", "route", "broadcast", "tasks", Debate(ties="leader")]
)
def test_a_protocol_that_needs_a_model_says_so(inline, protocol):
    with pytest.raises(ConfigurationError, match="model="):
        team(protocol).run(QUESTION)
