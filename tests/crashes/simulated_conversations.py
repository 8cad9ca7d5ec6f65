"""Conversations of several runs, each through one schedule of faults.

Questions, sent messages and tool results are marks, such as `#q1`. An answer lists the marks that its author was
shown, so it differs from the answer without faults if one is lost, repeated or out of order.
"""

import asyncio
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from crashes.simulation import STALL_SECONDS, Schedule, Trial, Watched
from support import said, speaker
from teamtape import Agent, Compaction, RunContext, SqliteDb, Team, tool
from teamtape.core.reuse import request_digest
from teamtape.testing import call

STORIES = ["edit", "send", "queue", "interrupt", "compaction"]
# Under one a leader answers, and under the other a member.
CONVERSATIONS = [f"{story} {protocol}" for story in STORIES for protocol in ("coordinate", "sequential")]
_SUMMARISE = "Keep every mark."


@dataclass(frozen=True)
class ConversationSchedule(Schedule):
    shapes = CONVERSATIONS

    def trial(self):
        return Conversation(self)


class Conversation(Trial):
    def make_team(self):
        self.story, protocol = self.schedule.shape.split()
        self.author = "desk" if protocol == "coordinate" else "writer"
        self.holds, self.reached = {}, defaultdict(asyncio.Event)
        return _team(protocol, self.schedule.idempotent, compacts=self.story == "compaction")

    def result_of(self, requirement):
        return requirement.tool_args["mark"].replace("_", "#")

    async def model_call(self, request):
        # After a crash a message may be heard sooner, so the requests cannot be compared with those without faults.
        repeated = self.world.committed[request_digest({}, request)]
        self.check(self.stalled or not repeated, "a committed model call was repeated")
        await self.step("model call")

    async def answering(self, who):
        """Holds the first question's answers until the user has acted, however often a crash makes them start anew."""
        if who in self.holds:
            self.reached[who].set()
            await self.holds[who].wait()

    def ask(self, number, **options):
        question = f"#q{number}" + " and so on" * 100 * (self.story == "compaction")
        return lambda: self.team.arun(question, run_id=f"r{number}", session_id="s", **options)

    async def held_run(self, *authors):
        self.holds = {who: asyncio.Event() for who in authors}
        running = asyncio.create_task(self.finish(self.ask(1)))
        await self.reached[authors[0]].wait()
        return running

    async def send(self, text):
        """`send` takes no key, so a caller that died looks at the tape before it sends again."""
        stored = self.world.committed["sent"]
        while self.world.committed["sent"] == stored:
            sending = self.site().driver.run(self.team.asend("r1", text, session_id="s"))
            await asyncio.wait([sending])
            if not sending.cancelled():
                self.check(sending.result(), "a message was refused")
                return
            await asyncio.sleep(STALL_SECONDS + 1)

    async def converse(self):
        runs = await getattr(self, f"_{self.story}")()
        return (runs[-1].status, [(run.status, run.content) for run in runs])

    async def _edit(self):
        first = await self.finish(self.ask(1))
        edited = await self.finish(lambda: self.team.acontinue_run(first, edit="#q2", new_run_id="r2"))
        return [first, edited, await self.finish(self.ask(3))]

    async def _send(self):
        running = await self.held_run("researcher", self.author)
        for number, who in enumerate(self.holds, 1):
            await self.reached[who].wait()
            await self.send(f"#say{number}")
            self.holds[who].set()
        return [await running, await self.finish(self.ask(2))]

    async def _queue(self):
        running = [await self.held_run("researcher")]
        for number in (2, 3):
            started = self.world.committed["started"]
            running.append(asyncio.create_task(self.finish(self.ask(number, if_busy="queue"))))
            while self.world.committed["started"] == started:
                await asyncio.sleep(0.1)
        self.holds["researcher"].set()
        return await asyncio.gather(*running)

    async def _interrupt(self):
        running = await self.held_run("researcher")
        second = await self.finish(self.ask(2, if_busy="interrupt"))
        self.holds["researcher"].set()
        return [await running, second]

    async def _compaction(self):
        return [await self.finish(self.ask(number)) for number in (1, 2, 3, 4)]

    def compare(self):
        outcome, expected = self.outcome, self.expected
        got, wanted = str(outcome.answer), str(expected.answer)
        if self.story == "queue" and outcome.pauses:  # The next run does not wait for a paused one, nor see its answer.
            got, wanted = (re.sub(r" (did|found|answer)\d", "", each) for each in (got, wanted))
        self.check(got == wanted, f"the answers differ: {outcome.answer}")
        self.compare_effects()
        for kind in ("sent", "compacting"):
            self.check(outcome.committed[kind] == expected.committed[kind], f"the tape holds another number of {kind}")


def _marks(text):
    return re.findall(r"#(\w+)", text)


async def _script(request):
    marks = _marks(said(request))
    if request.messages[0].content == _SUMMARISE:
        return " ".join(f"#{mark}" for mark in marks)
    who, number = speaker(request), [mark for mark in marks if mark.startswith("q")][-1][1:]
    if who == "researcher" and f"did{number}" not in marks:
        return call("look_up", mark=f"_did{number}")
    if who == "desk" and f"found{number}" not in marks:
        return call("delegate_task_to_member", member_id="researcher", task="Research.")
    if number == "1":
        await Trial.current.answering(who)
    return f"#found{number}" if who == "researcher" else f"#answer{number} after {' '.join(marks)}"


@cache
def _team(protocol, idempotent, compacts):
    @tool(idempotent=idempotent)
    async def look_up(mark: str, run_context: RunContext) -> str:
        await Trial.current.effect(run_context.idempotency_key)
        return mark.replace("_", "#")

    return Team(
        [Agent(name="researcher", tools=[look_up]), Agent(name="writer")],
        name="desk",
        protocol=protocol,
        model=Watched(_script),
        db=SqliteDb("simulated.db"),
        add_history_to_context=True,
        compaction=Compaction(1000, instructions=_SUMMARISE) if compacts else None,
    )
