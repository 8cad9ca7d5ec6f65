"""Queues, messages and summaries in each database, and in an export."""

from support import wait_until
from teamtape import Agent, Compaction
from teamtape.testing import ScriptedModel


def test_a_queue_with_messages_and_summaries_moves_whole(runtime, db, other_db, ledger, tmp_path):
    async def script(request):
        ledger.add("asked")
        await ledger.await_at()
        return (
            " ".join(word for each in request.messages for word in each.content.split() if word.isdigit()) + " la" * 99
        )

    def numbers(run):
        return list(dict.fromkeys(word for word in run.content.split() if word.isdigit()))

    compaction = Compaction(300, instructions="Keep the numbers.")
    agent = Agent(model=ScriptedModel(script), add_history_to_context=True, compaction=compaction, db=db)
    runs = [agent.submit(str(number), session_id="s", if_busy="queue") for number in range(6)]
    wait_until(ledger.entries)
    assert agent.send(runs[-1].run_id, "6")
    ledger.open()
    assert numbers(agent.wait_run(runs[-1].run_id)) == list("0123456")
    assert any(step.kind == "compact" for run in db.get_session("s").runs for step in run.steps)
    db.export_session("s", tmp_path / "s.jsonl")
    other_db.import_session(tmp_path / "s.jsonl")
    assert other_db.get_session("s") == db.get_session("s")
    agent.db = other_db
    assert numbers(agent.run("7", session_id="s", if_busy="reject")) == list("01234567")
