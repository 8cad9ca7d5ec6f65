"""Reading the reviewer's verdicts."""

from teamtape.protocols.interface import View
from teamtape.schema.steps import Step


def rejection(view: View) -> Step | None:
    """The latest review, if it rejects and the author of that work has not answered since."""
    review = next((step for step in reversed(view.steps) if step.verdict), None)
    if review is None or review.verdict is None or review.verdict.approved:
        return None
    author = author_of(view, review)
    return None if any(step.ok and step.member == author for step in view.steps[review.id :]) else review


def author_of(view: View, review: Step) -> str | None:
    return None if review.reviews is None else view.steps[review.reviews].member


def feedback_in(review: Step | None) -> str | None:
    """Never empty for a rejection, so that a member can tell rework from a first attempt."""
    if review is None or review.verdict is None or review.verdict.approved:
        return None
    return review.verdict.feedback or "The reviewer rejected the work, and gave no reason."
