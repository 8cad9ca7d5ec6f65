"""From the arguments of a call to a command. Wrong ones raise here, before anything is stored."""

import base64
import dataclasses
import json
import mimetypes
import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

from pydantic import BaseModel

from teamtape.core.conversation import opening_of
from teamtape.core.ids import SEPARATOR, child_id, parent_id
from teamtape.core.merge import same
from teamtape.core.replay import ReplayedRuns, requirements_of
from teamtape.core.state import CallState, RunState
from teamtape.core.structured import Mismatch
from teamtape.core.targets import step_name
from teamtape.engine.spec import Spec, SpecTree
from teamtape.models.base import Model
from teamtape.models.replies import TooLarge
from teamtape.schema.base import MAX_IMAGE_BYTES, MAX_INPUT_CHARS, Json, as_text, digest
from teamtape.schema.chat import Image
from teamtape.schema.errors import (
    Advice,
    ConfigurationError,
    bad_value,
    check_id,
    check_type,
    logger,
    nearest,
)
from teamtape.schema.events import Resolution, Sent
from teamtape.schema.files import File
from teamtape.schema.limits import Limits, as_limits
from teamtape.schema.messages import Branch, IfBusy, Regenerate, Resume, Start
from teamtape.schema.outputs import Requirement, RunOutput
from teamtape.team.agno import check_keywords
from teamtape.tools import ArgumentError, Tool, to_json
from teamtape.tools.context import stored_state
from teamtape.tools.conversion import VALIDATED_TWICE, changed_by_validators


class CallOptions(TypedDict, total=False):
    session_id: str | None
    user_id: str | None
    run_id: str | None
    dependencies: Mapping[str, Any] | None
    permissions: Iterable[str] | None
    limits: Limits | Mapping[str, Any] | None
    stream_events: bool | None


class RunOptions(CallOptions, total=False):
    """The keywords of `run`."""

    metadata: Mapping[str, Any] | None
    session_state: Mapping[str, Any] | None
    images: Sequence[Image | str | os.PathLike[str]] | None
    files: Sequence[File | str | os.PathLike[str]] | None
    protocol: str | None
    if_busy: IfBusy | None


class ContinueOptions(CallOptions, total=False):
    """The keywords of `continue_run`."""

    regenerate: bool
    continue_from: Literal["end", "last_user"] | int
    fork: bool
    rerun: str | int | Sequence[str | int] | None
    outputs: Mapping[Any, Any] | None
    input: Any
    edit: Any
    additional_instructions: str | None
    model: Model | None
    replace_original: bool | None
    new_run_id: str | None
    requirements: Sequence[Requirement] | None
    extend_limits: Limits | Mapping[str, Any] | None


def start_command(input: object, options: RunOptions) -> Start:
    check_keywords("run", options, [*RunOptions.__annotations__, "stream"])
    check_type("protocol", options.get("protocol"), str, "one of the names in allowed_protocols")
    if (if_busy := options.get("if_busy") or "parallel") not in get_args(IfBusy):
        raise bad_value("if_busy", if_busy, f"one of {', '.join(map(repr, get_args(IfBusy)))}")
    run_id, session_id = _new_id("run_id", options.get("run_id")), options.get("session_id")
    return Start(
        run_id=run_id,
        # Derived, so that repeating a call with its run_id also repeats its session.
        session_id=str(uuid.UUID(digest(run_id) + digest(run_id, 1)[:12])) if session_id is None else session_id,
        input=_question(input),
        if_busy=if_busy,
        images=tuple(map(_image, _listed("images", options.get("images")))),
        files=tuple(map(_file, _listed("files", options.get("files")))),
        state=_state(options.get("session_state")),
        metadata=_mapping("metadata", options.get("metadata"), lenient=True),
        protocol=options.get("protocol"),
        **_shared(options),
    )


def user_message(text: str) -> Sent:
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"A message is text that is not empty, and this is {text!r}.")
    return Sent(id=uuid.uuid4().hex, text=_sized("The message", text))


def source_of(run: RunOutput | None, options: ContinueOptions) -> tuple[str, str | None]:
    """The ids of the run to go on with, and of its session if that is known."""
    check_keywords("continue_run", options, [*ContinueOptions.__annotations__, "run_response", "stream"])
    if run is not None and not isinstance(run, RunOutput):
        raise ValueError(f"continue_run takes a run's output, or run_id=. It was given a {type(run).__name__}.")
    run_id = options.get("run_id") or (run.run_id if run else None)
    if run_id is None:
        raise ValueError("Say which run to continue: pass its output, or run_id=.")
    if run and run_id != run.run_id:
        raise ValueError(f"run_id={run_id!r} is not the id of the run that was passed.")
    check_top_run(run_id)
    check_id(session_id=options.get("session_id"), user_id=options.get("user_id"))
    return run_id, options.get("session_id") or (run.session_id if run else None)


def check_top_run(run_id: str) -> None:
    check_id(run_id=run_id)
    if parent_id(run_id):
        advice = Advice("rerun= asks one member again.", "--member asks one member again.")
        raise ConfigurationError(f"{run_id} is a member's run. Use its team's run;", advice=advice)


def continue_command(
    run: RunOutput | None, run_id: str, session_id: str, options: ContinueOptions
) -> Resume | Regenerate | Branch:
    at = _where(options)
    given, steering = options.get("input"), options.get("additional_instructions")
    check_type("additional_instructions", steering, str, "text")
    check_type("model", model := options.get("model"), Model, "a model, such as OpenAIChat(id=...)")
    if given is not None and steering is not None:
        raise ValueError("Pass input or additional_instructions, not both.")
    question = options.get("edit") if at == "edit" else given
    follow_up = at == "end" and given is not None
    if options.get("replace_original") is not None and (at is None or follow_up):
        raise ValueError(
            "replace_original is for calls that redo a run: regenerate, edit, rerun, continue_from or fork."
        )
    fields: dict[str, Any] = _shared(options) | {"session_id": session_id, "model": model.id if model else None}
    if at is None:
        if steering is not None or options.get("new_run_id"):
            name = "new_run_id" if steering is None else "additional_instructions"
            advice = Advice("Add regenerate=True, rerun=, continue_from= or fork=True.", "Add --fork.")
            raise ConfigurationError(f"{name} is for a fork.", advice=advice)
        extend = as_limits(options.get("extend_limits")).chosen()
        return Resume(run_id=run_id, resolutions=_resolutions(run, options), extend_limits=extend, **fields)
    for name in ("extend_limits", "requirements"):
        if options.get(name):
            raise ValueError(f"{name} is for going on with a run. A fork has a fresh budget, and asks again.")
    words = None if given is None or follow_up else _words(given)
    if at in ("regenerate", "rerun"):
        steering, words = words or steering, None
    rerun = _step_names(options.get("rerun"))
    if at == "rerun" and steering and not rerun:
        raise ValueError("Steering goes to the members named in rerun=. To steer the answer, regenerate this fork.")
    check_type("outputs", corrections := options.get("outputs") or {}, Mapping, "a dict")
    outputs = _mapping("outputs", dict(zip(_step_names([*corrections]), corrections.values(), strict=True)))
    for name, output in (options.get("outputs") or {}).items():
        if changed_by_validators(output):
            logger.warning("The correction of %s: %s", name, VALIDATED_TWICE)
    fields |= {
        "run_id": _new_id("new_run_id", options.get("new_run_id")),
        "source": run_id,
        "steering": _converted("additional_instructions", steering) or None,
        "replace": options.get("replace_original") is not False,
    }
    if at == "regenerate":
        return Regenerate(**fields)
    return Branch(
        at=at,
        follow_up=(_question(question),) if follow_up or at == "edit" else None,
        message=words,
        rerun=rerun,
        outputs=outputs,
        **fields,
    )


def _step_names(given: Any) -> tuple[str, ...]:
    names = [] if given is None or given == "" else list(given) if isinstance(given, list | tuple | set) else [given]
    for name in names:
        if type(name) is int and name < 0:
            raise ValueError("A compaction or a stop, whose id is -1, is no step to go back to.")
        if not isinstance(name, str) and type(name) is not int:
            raise bad_value("rerun or a key of outputs", name, "a member's name or a step's id, or a list of those")
    return tuple(name if isinstance(name, str) else step_name(name) for name in names)


def is_fork(options: ContinueOptions) -> bool:
    return _where(options) is not None


def _where(options: ContinueOptions) -> Literal["regenerate", "rerun", "edit", "last_user", "end"] | int | None:
    """Where to fork, or None to go on with the run itself."""
    at, rerun, outputs = options.get("continue_from", "end"), options.get("rerun"), options.get("outputs")
    if type(at) is not int and at not in ("end", "last_user"):
        advice = nearest(str(at), ["end", "last_user"])
        raise ValueError(f"continue_from={at!r} is not 'end', 'last_user' or a number of messages. {advice}")
    redoes = rerun is not None or outputs is not None
    if options.get("edit") is not None:
        if options.get("regenerate") or redoes or at != "end" or options.get("input") is not None:
            raise ValueError("edit= starts the turn again. Drop regenerate, rerun, outputs, continue_from and input.")
        return "edit"
    if options.get("regenerate"):
        if options.get("fork") or redoes or at != "end":
            raise ValueError("regenerate=True chooses its own checkpoint. Drop fork, rerun, outputs and continue_from.")
        return "regenerate"
    if redoes:
        if at != "end":
            raise ValueError("rerun and outputs decide again from the start. Drop continue_from.")
        check_type("outputs", outputs, Mapping, "a dict")
        if not (_step_names(rerun) or outputs):
            raise ValueError("rerun or outputs must name at least one member.")
        if both := set(_step_names(rerun)) & set(_step_names([*(outputs or ())])):
            name = min(both).removeprefix(SEPARATOR)
            raise ValueError(f"{name!r} is in both rerun and outputs. Ask it again or correct it, not both.")
        return "rerun"
    return at if at != "end" or options.get("fork") or options.get("input") is not None else None


def _resolutions(run: RunOutput | None, options: ContinueOptions) -> dict[str, Resolution]:
    requirements = [*(run.requirements if run else ()), *_listed("requirements", options.get("requirements"))]
    for requirement in requirements:
        check_type("Each of requirements", requirement, Requirement, "one of a paused run's requirements")
    resolutions = {}
    for each in requirements:
        if (resolution := each.resolution) is None:
            continue
        _sized("The result", resolution.result)
        if resolution.decision == "confirmed":
            # Read only now, so that an edit counts whether it came before confirm() or after.
            check_type("tool_args", each.tool_args, Mapping, "a dict")
            resolution = resolution.model_copy(update={"tool_args": _converted("tool_args", each.tool_args)})
        resolutions[each.id] = resolution
    return resolutions


def _shared(options: CallOptions) -> dict[str, Any]:
    check_id(session_id=options.get("session_id"), user_id=options.get("user_id"))
    check_type("stream_events", options.get("stream_events"), bool, "True or False")
    check_type("dependencies", options.get("dependencies"), Mapping, "a dict")
    permissions = options.get("permissions")
    if permissions is not None:
        permissions = _listed("permissions", permissions)
        for permission in permissions:
            check_id(permission=permission)
    return {
        "user_id": options.get("user_id"),
        "limits": as_limits(options.get("limits")).chosen(),
        "permissions": None if permissions is None else tuple(sorted(permissions)),
    }


def _new_id(name: str, given: str | None) -> str:
    check_id(**{name: given})
    if given and SEPARATOR in given:
        raise ValueError(f"{name} must not hold {SEPARATOR!r}, which marks members' runs.")
    return given or str(uuid.uuid4())


def _listed(name: str, items: Any) -> list[Any]:
    if isinstance(items, str | Mapping | File | Image) or not isinstance(items or (), Iterable):
        raise ValueError(f"{name} must be a list or a set, and is a {type(items).__name__}.")
    return list(items or ())


def _input(value: object) -> Json:
    if value is None or (isinstance(value, str) and not value.strip()):
        raise ValueError("The input is empty. Pass the question, as in run('What is the weather in Paris?').")
    return _converted("The input", _sized("The input", value) if isinstance(value, str) else value)


def _question(value: object) -> Json:
    """The session actor takes a conversation apart, so that a run id is bound to the input as it was given."""
    opening_of(converted := _input(value))
    return converted


def _words(value: object) -> str:
    opening = opening_of(_input(value))
    if opening["messages"] or opening["images"] or opening["files"]:
        raise ValueError("In a fork, input is one message of text. To ask another question, use edit=.")
    return as_text(opening["input"])


def checked_input(spec: Spec, question: Json, given: object = None) -> Json:
    """JSON in text becomes data. Of a conversation, the last message is checked, and it stays as it was written."""
    if spec.input_schema is None:
        return question
    try:
        checked = spec.input_schema.read_input(asked := opening_of(question)["input"])
    except Mismatch as mismatch:
        raise ValueError(f"The input does not fit the input_schema of {spec.name}: {mismatch}.") from None
    is_instance = isinstance(given, BaseModel) or dataclasses.is_dataclass(given)
    if is_instance and type(read := spec.input_schema.instance(checked)) is type(given) and read != given:
        raise ValueError(
            "The input is not the same once it is stored as JSON and read as its input_schema. "
            "A secret or excluded field, or a validator that changes valid values, does that. Pass its data as a dict."
        )
    return checked if asked == question else question


def _converted(what: str, value: object, lenient: bool = False) -> Json:
    try:
        return _sized(what, to_json(value, lenient=lenient, limit=MAX_INPUT_CHARS))
    except TooLarge as error:
        raise ValueError(f"{what} is too large. {error}") from None


def _sized(what: str, value: Json) -> Json:
    if (size := len(as_text(value))) > MAX_INPUT_CHARS:
        raise ValueError(f"{what} has {size:,} characters, and the limit is {MAX_INPUT_CHARS:,}.")
    return value


def _mapping(name: str, value: Mapping[str, Any] | None, lenient: bool = False) -> dict[str, Json]:
    check_type(name, value, Mapping, "a dict")
    return _converted(name, dict(value), lenient) if value else {}


def _state(value: Mapping[str, Any] | None) -> dict[str, Json]:
    check_type("session_state", value, Mapping, "a dict")
    return _sized("session_state", stored_state(value, "The state of a call")) if value else {}


def _image(given: object) -> Image:
    if isinstance(given, str) and given.startswith(("http://", "https://", "data:")):
        given = Image(url=given)
    if isinstance(given, Image):
        size, name = len(given.url) * 3 // 4, "An image"
    elif isinstance(given, str | os.PathLike) and (path := Path(given)).is_file():
        size, name = path.stat().st_size, str(path)
    else:
        raise ValueError(f"An image is an address, an Image or the path of a file, and {given!r} is none of those.")
    if size > MAX_IMAGE_BYTES:
        raise ValueError(f"{name} has {size:,} bytes, and the limit for an image is {MAX_IMAGE_BYTES:,}.")
    if isinstance(given, Image):
        return given
    kind = "image/webp" if path.suffix.lower() == ".webp" else mimetypes.guess_type(path)[0] or ""
    if not kind.startswith("image/"):
        raise ValueError(f"{path} is not named like an image. Use a .png, .jpg, .gif or .webp file.")
    return Image(url=f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}")


def _file(given: object) -> File:
    if isinstance(given, File):
        return given
    return File(url=given) if isinstance(given, str) and given.startswith(("http://", "https://")) else File(given)


def with_checked_edits(
    resolutions: Mapping[str, Resolution], replay: ReplayedRuns, tree: SpecTree
) -> dict[str, Resolution]:
    """Each confirmation comes with its requirement's arguments, and keeps them only if they differ from the tape's."""
    known, checked = requirements_of(replay), dict(resolutions)
    for name, resolution in resolutions.items():
        if resolution.tool_args is not None and name in known:
            run, call, hold = known[name]
            edit = _edit(call, hold, resolution.tool_args, _tool_of(replay, tree, run, call))
            checked[name] = resolution.model_copy(update={"tool_args": edit})
    return checked


def _edit(call: CallState, hold: int, arguments: dict[str, Json], tool: Tool | None) -> dict[str, Json] | None:
    shown = call.shown[hold - 1]
    if same(arguments, shown):
        return None
    if call.open and hold == call.holds and call.held:
        raise ValueError(
            f"An earlier attempt at {call.call.name} may have taken effect, so its arguments cannot be changed. "
            "Confirm it as it is, reject it, or provide its result."
        )
    try:
        arguments = tool.check(json.dumps(arguments)) if tool else arguments
    except ArgumentError as error:
        raise ValueError(f"The edited call to {call.call.name} is refused, and still waits. {error}") from None
    return None if same(arguments, shown) else arguments


def _tool_of(replay: ReplayedRuns, tree: SpecTree, run: RunState, call: CallState) -> Tool | None:
    """None if the team no longer has it, which the session actor reports."""
    above, *numbers = run.run_id.split(SEPARATOR)
    for number in numbers:
        member = replay.run(above).steps[int(number)].plan.member or ""
        if member not in tree.members:
            return None
        above, tree = child_id(above, int(number)), tree.members[member]
    return tree.spec.tools.get(call.call.name)
