"""Turning one piece of mailed work into a run that the loop can drive."""

import time
from dataclasses import dataclass

from teamtape.core.briefing import prompt
from teamtape.core.fold import begin
from teamtape.core.library import Library
from teamtape.core.state import RunState
from teamtape.core.structured import Form
from teamtape.engine.blueprint import Blueprint, with_fallbacks
from teamtape.engine.journal import Journal
from teamtape.engine.loop import drive
from teamtape.engine.post import OnNote
from teamtape.engine.run import Run, Services
from teamtape.engine.stopwatch import Stopwatch
from teamtape.models.base import Model
from teamtape.schema.codec import decode_specs, json_text
from teamtape.schema.events import Cut, Ended, Fork, Started, Terms
from teamtape.schema.mail import Assign, Recall, Scope, Work
from teamtape.schema.steps import Verdict

_SHORTEST_SECRET = 12
"""Shorter keys are placeholders for local servers, such as "none", and occur in ordinary text."""


@dataclass(repr=False)
class Job:
    services: Services
    work: Work
    blueprint: Blueprint
    parcels: dict[str, str]
    model: Model | None
    note: OnNote

    def run(self, scope: Scope, state: RunState, writer: str) -> Run:
        blueprint, services = self.blueprint, self.services
        secrets = list(blueprint.secrets)
        if self.model and self.model is not blueprint.model:
            secrets += [secret for model in with_fallbacks(self.model) for secret in model.secrets()]
        secrets = [secret for secret in secrets if len(secret) >= _SHORTEST_SECRET]
        watch = Stopwatch(state.duration, self.note)
        return Run(
            services=services,
            blueprint=blueprint,
            seat=self.work.seat,
            parcels=self.parcels,
            scope=scope,
            journal=Journal(services.post, scope, state, writer, secrets, watch, self.note, services.keep_append),
            watch=watch,
            note=self.note,
            model=self.model,
            form=Form.of(blueprint.output_schema) if blueprint.output_schema else None,
        )

    def member_terms(self, request: Assign) -> Terms:
        """A member spends from its team, so only the limits that it spells out bind it further. Rounds are its own."""
        limits = self.blueprint.limits
        own = limits.chosen() | ({"max_rounds": limits.max_rounds} if self.blueprint.roster.members else {})
        caps = {name: cap for name, cap in own.items() if cap is not None}
        # A nested team reuses a member's work only under the same permissions.
        permissions = request.scope.permissions if self.blueprint.roster.members else ()
        return Terms(limits=caps, permissions=permissions, attempt=request.attempt)

    async def start_member(self, request: Assign, writer: str, library: Library | None) -> Ended:
        brief, is_function = request.brief, self.blueprint.function is not None
        fork, base = _fork(request, library) if library and not is_function else (None, None)
        started = Started(
            definition=self.blueprint.definition,
            input=brief.task or brief.input if is_function else prompt(brief, request.reviewing),
            images=brief.images,
            state=json_text(self.blueprint.session_state | brief.session_state),
            terms=self.member_terms(request),
            fork=fork,
        )
        if fork and base and fork.mode == "branch":
            started = started.model_copy(update={"input": base.started.input})
        run = self.run(request.scope, begin(request.run_id, started, time.time(), base), writer)
        run.journal.record(started)
        return await self.drive_member(run, request)

    async def drive_member(self, run: Run, request: Assign) -> Ended:
        run.brief, run.offers = request.brief, decode_specs(request.offers)
        if request.reviewing:
            run.form = Form.of(Verdict)
        elif request.output_schema:
            run.form = Form(request.output_schema, enforce=request.enforce)
        if window := self.blueprint.window:
            run.history = (await run.journal.ask(Recall, name=self.blueprint.name, window=window)).history
        return await drive(run)


def _fork(request: Assign, library: Library) -> tuple[Fork | None, RunState | None]:
    begun = next((place for place in request.resumes if library.find(*place)), None)
    if (source := begun or request.reuse) is None or (base := library.find(*source)) is None:
        return None, None
    position = source[1] or library.position(base.run_id)
    if not begun:
        return Fork(mode="reuse", base=base.run_id, position=position, rerun=request.force), base
    # Whatever is new in the brief, such as the error of the attempt before, follows the work that is kept.
    brief, asked = request.brief, str(base.started.input)
    news = "\n\n".join(text for text in (brief.feedback, brief.instructions) if text and text not in asked)
    cut = Cut(steps=len(base.steps))
    if (
        base.steps
        and not base.steps[-1].is_member
        and not (base.steps[-1].result and base.steps[-1].result.error is None)
    ):
        cut = Cut(steps=len(base.steps), exchanges=len(base.steps[-1].exchanges))
    return Fork(mode="branch", base=base.run_id, position=position, cut=cut, steering=news or None), base
