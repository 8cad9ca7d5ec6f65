"""`make simulate` is the long mode."""

import random

import pytest

from crashes.simulated_conversations import CONVERSATIONS, ConversationSchedule
from crashes.simulation import SHAPES, Schedule, baseline, every_boundary, failures, simulate
from teamtape.session import appends


@pytest.fixture
def schedules(request):
    return request.config.getoption("--schedules")


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_invariants_1_to_4_with_each_part_crashed_at_every_event(shape, schedules):
    # The long mode crashes every part at each boundary. Otherwise, but for one shape, the parts take turns.
    every_part = schedules >= 10_000 or shape == "parallel"
    assert failures(every_boundary(shape, {"after commit", "after effect"}, every_part)) == []


@pytest.mark.timeout(3600)
def test_invariants_1_to_4_under_random_crashes_and_late_and_repeated_mail(schedules):
    assert failures(map(Schedule.at_random, range(schedules))) == []


@pytest.mark.parametrize("every", [7, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", CONVERSATIONS)
def test_a_conversation_is_the_same_after_a_crash_at_each_event(shape, every, schedules):
    crashes = every_boundary(shape, {"after commit", "after effect"}, schedules >= 10_000, ConversationSchedule)
    # The parts take turns, so a fixed stride could pick the same one each time.
    crashes = list(crashes)
    assert failures(random.Random(shape).sample(crashes, len(crashes) // every)) == []


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_conversation_is_the_same_under_random_crashes_and_late_and_repeated_mail(schedules):
    assert failures(map(ConversationSchedule.at_random, range(schedules))) == []


def test_a_late_result_settles_a_second_unknown_outcome():
    assert failures([Schedule("sequential", faults=((7, "researcher"), (15, "stall")), seed=511)]) == []


def test_a_seed_replays():
    one, two = (simulate(Schedule("parallel", faults=((9, "team"),), noise=0.3, seed=5)) for _ in range(2))
    assert one.boundaries == two.boundaries != simulate(Schedule("parallel", noise=0.3, seed=6)).boundaries


def test_a_crash_around_a_write_pauses_the_run():
    [after] = [n for n, (kind, _) in enumerate(baseline("coordinate").boundaries) if kind == "after effect"]
    outcome = simulate(Schedule("coordinate", faults=((after, "researcher"),)))
    assert (outcome.pauses, len(outcome.effects), outcome.problems) == (1, 1, [])


def test_the_simulation_notices_when_fencing_is_broken(monkeypatch):
    stalls = [each for each in every_boundary("coordinate", {"model call"}) if each.faults[0][1] == "stall"]
    stalls = [Schedule(each.shape, faults=each.faults) for each in stalls]
    assert failures(stalls) == []
    fenced_append = appends.append

    async def trusting_append(tapes, request, now):
        run = await tapes.run("r")
        writer_record = run.writer_record(request.run_id[1:])
        writer_record.writer, writer_record.appends, run.status = request.writer, request.number, "RUNNING"
        return await fenced_append(tapes, request.model_copy(update={"epoch": run.epoch}), now)

    monkeypatch.setattr(appends, "append", trusting_append)
    assert any("an effect happened twice" in problems for _, problems in failures(stalls))
