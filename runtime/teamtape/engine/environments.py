"""The environments of an evaluation's items. Each lives in one actor, and so do the runs whose code may use it."""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable
from typing import Any

from teamtape.engine.spec import Spec
from teamtape.schema.base import MAX_RESULT_CHARS, Json
from teamtape.schema.errors import EnvironmentLost, TeamtapeError
from teamtape.tools import call_user, to_json
from teamtape.tools.resources import Holder, is_manager


def may_use_environment(spec: Spec) -> bool:
    has_code = spec.function or spec.pre_hooks or spec.post_hooks or spec.tool_hooks or spec.instructions
    return bool(has_code) or any(tool.takes_context for tool in spec.tools.values())


class Environments:
    def __init__(self) -> None:
        self._holders: dict[str, Holder] = {}

    async def open(self, key: str, factory: Callable[[], Any]) -> None:
        holder = self._holders[key] = Holder(functools.partial(_as_manager, factory))
        await holder.value()

    async def get(self, key: str) -> Any:
        if key not in self._holders:
            raise EnvironmentLost("Its environment was lost, since the actor that held it has died.")
        return await self._holders[key].value()

    async def outcome(self, key: str) -> Json:
        outcome = getattr(await self.get(key), "outcome", None)
        return to_json(await call_user(outcome), lenient=True, limit=MAX_RESULT_CHARS) if callable(outcome) else None

    async def close(self, key: str) -> None:
        if (holder := self._holders.pop(key, None)) and (problem := await holder.close()):
            raise TeamtapeError(f"It {problem}.")

    async def close_all(self) -> None:
        while self._holders:
            await self._holders.popitem()[1].close()


async def _as_manager(factory: Callable[[], Any]) -> Any:
    made = await call_user(factory)
    return made if is_manager(made) or inspect.isgenerator(made) or inspect.isasyncgen(made) else _closing(made)


@contextlib.asynccontextmanager
async def _closing(environment: Any) -> AsyncIterator[Any]:
    try:
        yield environment
    finally:
        if close := getattr(environment, "aclose", None) or getattr(environment, "close", None):
            await call_user(close)
