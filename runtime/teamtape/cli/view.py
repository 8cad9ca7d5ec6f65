"""`view`: the local page. Only with --allow-actions does it need the team's code, or Ray."""

import signal
import threading
from contextlib import ExitStack, suppress
from typing import Annotated

from teamtape.cli.options import ByOption, InlineOption, PermissionOption, UsageError, flag
from teamtape.cli.output import Output
from teamtape.cli.target import Target, place_of

_ACTIONS = "Let the page run the team: ask, regenerate, rerun, correct, approve and cancel."


def view(
    target: Target,
    out: Output,
    port: Annotated[int, flag("--port N", "By default a free one.", min=0, max=65535, show_default=False)] = 0,
    open_browser: Annotated[bool, flag("--open", "Open the page in a browser.")] = False,
    allow_actions: Annotated[bool, flag("--allow-actions", _ACTIONS)] = False,
    permission: PermissionOption = None,
    by: ByOption = None,
    inline: InlineOption = False,
) -> None:
    """Serve a local page of sessions, runs and evaluations."""
    import webbrowser

    from teamtape.viewer import viewing

    if (permission or by) and not allow_actions:
        raise UsageError(f"{'--permission' if permission else '--by'} is for actions. Add --allow-actions.")
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        db, actions = target.team.db if allow_actions else target.db, None
        if allow_actions:
            from teamtape.cli.work import working
            from teamtape.viewer.actions import Actions

            stack.enter_context(working(target, out, inline))
            actions = Actions(target.team, models=target.models(), permissions=permission or (), by=by)
        url = stack.enter_context(viewing(db, port, actions=actions))
        out.note(f"Showing {place_of(db)} until Ctrl-C. Open this address, which holds the token:")
        out.result({"url": url}, url)
        if actions:
            out.note(f"Whoever has it can run {actions.team.name}, and approve its calls.")
            # So that calls in flight are recorded, as on Ctrl-C.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        if open_browser:
            webbrowser.open(url)
        threading.Event().wait()
