"""Small members, and ways to read a run."""

import asyncio

from teamtape import Verdict
from teamtape.testing import ScriptedModel


def member(name, *replies):
    """A function member for the inline runtime, which keeps its briefs.

    It gives the replies in turn, and then the last again. One may be an exception, or a function of the brief.
    """

    async def act(brief):
        act.briefs.append(brief)
        reply = replies[min(len(act.briefs), len(replies)) - 1] if replies else f"{name} {len(act.briefs)}"
        if isinstance(reply, Exception):
            raise reply
        return reply(brief) if callable(reply) else reply

    act.__name__, act.briefs = name, []
    return act


def leader(*replies):
    """A model for the inline runtime that gives the replies in turn, and the list of the requests it gets."""
    requests = []

    async def script(request):
        requests.append(request)
        return replies[min(len(requests), len(replies)) - 1]

    return ScriptedModel(script), requests


def no(feedback="Try harder."):
    return Verdict(approved=False, feedback=feedback)


def asked(run):
    return " ".join(response.name for response in run.member_responses)


def refusals(run):
    return [step.reason for step in run.steps if step.kind == "refuse"]


def meeting(count):
    """Makes members that answer with their names, but only once `count` of them are at work together."""
    barrier = asyncio.Barrier(count)

    def member_at(name):
        async def act(brief):
            await barrier.wait()
            return name

        act.__name__ = name
        return act

    return member_at
