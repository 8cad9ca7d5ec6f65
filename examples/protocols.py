"""The same three members under two protocols. It needs no model and no key.

    PROTOCOL=sequential python examples/protocols.py       # one pass, which the reviewer rejects
    PROTOCOL=hierarchical python examples/protocols.py     # the supervisor sends it back, and round 2 is approved

A topic may follow as an argument.
"""

import os
import sys

from teamtape import Brief, Decision, Hierarchical, Limits, Sequential, Team, Verdict

STOP_CONDITION = "Stop condition:"


def researcher(brief: Brief) -> list[str]:
    """Collects the facts."""
    return ["members do the work", "a protocol decides who is next"]


def writer(brief: Brief) -> str:
    """Writes a draft from the facts."""
    draft = f"{brief.input}: {', and '.join(brief.outputs['researcher'])}."
    if brief.feedback:
        draft += f" {STOP_CONDITION} the reviewer approves, or the rounds run out."
    return draft


def reviewer(brief: Brief) -> Verdict:
    """Accepts only a draft that says when the team stops."""
    if STOP_CONDITION in brief.work:
        return Verdict(approved=True, feedback="The draft is complete.")
    return Verdict(approved=False, feedback="The draft states no stop condition.")


def supervisor(brief: Brief) -> Decision:
    last = next((step for step in reversed(brief.steps) if step.member in ("researcher", "writer", "reviewer")), None)
    if last is None:
        return Decision(action="delegate", assignee="researcher", reason="Facts come first.")
    if last.error:
        return Decision(action="abort", reason=f"{last.member} failed: {last.error}")
    if last.verdict is None:
        following = "writer" if last.member == "researcher" else "reviewer"
        return Decision(action="delegate", assignee=following, reason=f"The {last.member} is done.")
    if last.verdict.approved:
        return Decision(action="finish", reason="The reviewer approved.")
    return Decision(action="revise", assignee="writer", reason=last.verdict.feedback)


PROTOCOLS = {"sequential": Sequential(), "hierarchical": Hierarchical(supervisor=supervisor)}


def main() -> None:
    name = os.environ.get("PROTOCOL", "sequential").strip().lower()
    if name not in PROTOCOLS:
        sys.exit(f"PROTOCOL cannot be {name!r}. Choose from: {', '.join(PROTOCOLS)}.")
    team = Team(
        name="desk",
        members=[researcher, writer, reviewer],
        reviewer="reviewer",
        protocol=PROTOCOLS[name],
        limits=Limits(max_rounds=3),
    )
    run = team.run(" ".join(sys.argv[1:]) or "How a team of agents works").raise_for_status()
    print(f"protocol: {name}")
    print(f"rounds: {run.rounds}")
    print(f"review: {'approved' if run.approved else 'rejected'}. {run.verdict.feedback}")
    print(f"draft: {run.content}")


if __name__ == "__main__":
    main()
