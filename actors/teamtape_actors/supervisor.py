"""The supervisor actor owns the runs in which a supervisor decides what its team does next.

It takes `Supervise` from a team actor whose protocol has a supervisor, such as `protocols/hierarchical.py`. The brief
holds the work so far, and the reply holds a `Decision`, which the protocol checks and the team actor carries out. The
supervisor never writes to a member. It has an actor to itself, so that no member's tool can hold up a decision.
"""

from teamtape.schema.messages import Notify, Outcome, Supervise
from teamtape_actors.member import MemberActor


class SupervisorActor(MemberActor):
    """It takes `AskMember` too, since a supervisor may be a team with nested teams."""

    @Supervise.handler
    async def supervise(self, message: Supervise, notify: Notify) -> Outcome:
        """A decision is a run on the tape, so that it is budgeted, recovered and reused like a member's work."""
        return await self.do_step(message, notify)
