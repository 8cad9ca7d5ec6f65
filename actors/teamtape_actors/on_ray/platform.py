"""Reaching Ray actors by name, from the driver or from another actor."""

import asyncio
import os
import secrets
import threading
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayError, RuntimeEnvSetupError

from teamtape import threads
from teamtape.mail.sender import CONNECT_SECONDS, Unreachable
from teamtape.mail.watchdog import Pulse
from teamtape.schema.errors import ClusterError, logger
from teamtape.schema.messages import Role
from teamtape.tools import call_user
from teamtape_actors import actor_class
from teamtape_actors.on_ray import packing
from teamtape_actors.on_ray.large import Store
from teamtape_actors.on_ray.nodes import OWN_PLACEMENT, demand_of, preferably_on
from teamtape_actors.on_ray.process import WATCH_SECONDS, Process, Setup
from teamtape_actors.on_ray.sources import Gatherer, Reloads
from teamtape_actors.on_ray.unix_socket import SocketClient

if TYPE_CHECKING:
    from teamtape_actors.worker import Worker


_PATIENCE_FOR_WRITES = 15
_OUR_OPTIONS = {"name", "namespace", "lifetime", "get_if_exists"}
_RESERVATIONS = {"num_cpus", "num_gpus", "memory", "resources", "accelerator_type"}
_ALIVE = 2
_RESERVE_SECONDS = 15
_DRIVER_GONE_SECONDS = 3600


@cache
def _remote(role: Role) -> Any:
    # Task events cost more than the calls that they describe.
    options: dict[str, Any] = {"num_cpus": 0, "max_restarts": -1, "enable_task_events": False}
    options["concurrency_groups"] = {"pulse": 1}
    return ray.remote(**options)(actor_class(role))


def check_options(options: Mapping[str, Any]) -> None:
    if ours := sorted(_OUR_OPTIONS & options.keys()):
        raise ValueError(f"teamtape sets {ours[0]} itself.")
    if options:
        _remote("member").options(**options)


class RayPlatform:
    def __init__(self, setup: Setup, gatherer: Gatherer | None = None) -> None:
        self._setup, self._gatherer = setup, gatherer
        self._reloads = Reloads()
        self.unpacker = packing.Unpacker(setup.detached, setup.namespace)
        self.max_stall_seconds = setup.max_stall_seconds
        self._store: Store | None = None
        self._handles: dict[str, Any] = {}
        self._sockets: dict[str, SocketClient] = {}

    def create(self, role: Role, address: str, **options: Any) -> Any:
        """A detached actor may be there already, and is then used as it is."""
        if self._setup.detached:
            options |= {"lifetime": "detached", "get_if_exists": True}
        process = partial(Process if role == "session" else WorkerProcess, self._setup)
        handle = _remote(role).options(name=address, namespace=self._setup.namespace, **options).remote(process)
        self._handles[address] = handle
        return handle

    def exchange(self, address: str, sender: str, token: str, number: int, mail: str) -> Awaitable[tuple[str, str]]:
        if not token:
            return self._greet(address, sender)
        if client := self._sockets.get(address):
            return client.exchange(sender, token, number, mail)
        return self._call(address, "exchange", sender, token, number, mail)

    async def _greet(self, address: str, sender: str) -> tuple[str, str]:
        """First contact with an incarnation always goes through Ray, which knows where it is."""
        self.leave(address)
        node, name = await self._call(address, "socket")
        is_near = self._setup.unix_socket and node == ray.get_runtime_context().get_node_id()
        if is_near and name and (client := await SocketClient.connect(name)):
            self._sockets[address] = client
        reply: tuple[str, str] = await self._call(address, "exchange", sender, "", 0, "")
        return reply

    def leave(self, address: str) -> None:
        if client := self._sockets.pop(address, None):
            client.transport.close()

    async def pid_of(self, address: str) -> int:
        return int(await self._call(address, "pid"))

    async def pulse_of(self, address: str) -> Pulse:
        return Pulse(*await self._call(address, "pulse"))

    def is_up(self, address: str) -> bool:
        if (handle := self._handles.get(address)) is None:
            return False
        try:
            return bool(handle._get_local_state() == _ALIVE)
        except AttributeError:  # Ray has no public word for it. Without it, only an actor that has greeted us counts.
            return address in self._sockets

    def restart(self, address: str) -> None:
        if handle := self._handles.get(address):
            ray.kill(handle, no_restart=False)

    async def _call(self, address: str, method: str, *arguments: object) -> Any:
        handle = self._handles.get(address) or await self._find(address)
        try:
            if method == "exchange":
                return await handle.exchange.remote(*arguments)
            if method == "pulse":
                return await handle.pulse.options(concurrency_group="pulse").remote()
            return await handle.control.remote(method, *arguments)
        except RayError as error:
            raise self._explained(address, handle, error) from None

    async def _find(self, address: str) -> Any:
        try:
            handle = await call_user(ray.get_actor, address, self._setup.namespace)
        except ValueError:
            raise Unreachable("it does not exist") from None
        return self._handles.setdefault(address, handle)

    def _explained(self, address: str, handle: Any, error: RayError) -> Exception:
        last_line = str(error).strip().splitlines()[-1] if str(error).strip() else type(error).__name__
        init_failed = isinstance(error, ActorDiedError) and error.actor_init_failed
        if init_failed or isinstance(error, ActorUnschedulableError | RuntimeEnvSetupError):
            return ClusterError(f"The actor {address} cannot start: {last_line}")
        if isinstance(error, ActorDiedError) and self._handles.get(address) is handle:
            del self._handles[address]  # Its creator may make another under the same name.
        return Unreachable(last_line)

    def pack(self, value: object) -> str:
        return packing.pack(value, self._gatherer, self._reloads, self._store)

    def unpack(self, text: str) -> Any:
        return self.unpacker.unpack(text)

    async def offload(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await call_user(function, *arguments)

    async def spawn(self, role: Role, like: tuple[str, str] | None = None) -> str:
        if like is None:  # On this node, which is known to have the package.
            return self._spawn_on(role, ray.get_runtime_context().get_node_id(), {})
        address, request = like[0], (await self.offload(self.unpack, like[1])).value
        wanted = {name: value for name, value in request.options.items() if name != "replicas"}
        # This waits until the old actor is back, so that the new one does not take the resources that it needs.
        node, devices = await self._whereabouts(address)
        demand, free = demand_of(wanted), await self.offload(ray.available_resources)
        if all(free.get(name, 0) >= amount for name, amount in demand.items()):
            spawned = self._spawn_on(role, node, wanted)
            try:
                with suppress(Unreachable):
                    await asyncio.wait_for(self.pid_of(spawned), _RESERVE_SECONDS if demand else CONNECT_SECONDS)
                return spawned
            except BaseException as error:
                await self.retire(spawned)
                if not isinstance(error, TimeoutError):
                    raise
        # Waiting for what the old actor holds would never end. So it shares that: the same node and devices.
        shared = {name: value for name, value in wanted.items() if name not in _RESERVATIONS | {"scheduling_strategy"}}
        if devices:
            environment = dict(shared.get("runtime_env") or {})
            variables = {**environment.get("env_vars", {}), **devices, "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
            shared["runtime_env"] = environment | {"env_vars": variables}
        return self._spawn_on(role, node, shared)

    async def _whereabouts(self, address: str) -> tuple[str, dict[str, str]]:
        with suppress(TimeoutError):
            async with asyncio.timeout(CONNECT_SECONDS):
                while True:
                    with suppress(Unreachable):
                        found: tuple[str, dict[str, str]] = await self._call(address, "whereabouts")
                        return found
                    await asyncio.sleep(0.1)
        raise ClusterError(f"The actor {address} did not start again in {CONNECT_SECONDS} s.")

    def _spawn_on(self, role: Role, node: str, options: dict[str, Any]) -> str:
        if not OWN_PLACEMENT & options.keys():
            options = options | {"scheduling_strategy": preferably_on(node, unless_full=bool(demand_of(options)))}
        self.create(role, address := f"isolated-{secrets.token_hex(4)}", **options)
        return address

    async def retire(self, address: str) -> None:
        self.leave(address)
        with suppress(Unreachable):
            handle = self._handles.get(address) or await self._find(address)
            self._handles.pop(address, None)
            ray.kill(handle)


class WorkerProcess(Process, RayPlatform):
    """The process of an actor that drives runs. It reaches other actors, and holds copies of its drivers' objects."""

    def __init__(self, setup: Setup, actor: "Worker") -> None:
        RayPlatform.__init__(self, setup)
        Process.__init__(self, setup, actor)
        self._actor = actor
        self._forgetting: asyncio.Task[None] | None = None
        self._warming, self._is_new = threading.Lock(), True

    def tick(self) -> None:
        """A thread cannot be stopped, and one that spins takes turns at the GIL with every other run here."""
        super().tick()
        limit = (self.max_stall_seconds or 0) * (_PATIENCE_FOR_WRITES if self._actor.services.open_writes else 1)
        if limit and threads.abandoned_cpu() > limit and self._mailbox.count_senders():
            logger.warning("Blocking code is still using the CPU long after its run gave up. Its actor is restarted.")
            os._exit(1)

    async def warm_up(self) -> None:
        await self.offload(self._import_sdk)

    def _import_sdk(self) -> None:
        # A failure is met again, and reported, by the first run.
        with self._warming, suppress(Exception):
            if self._is_new:
                self._is_new = False
                from teamtape.models import sdk

                sdk.warm_up(None)

    def unpack(self, text: str) -> Any:
        # The user's code may import the same packages, and two threads that do so can see them half made.
        with self._warming:
            self._is_new = False
        return super().unpack(text)

    async def socket(self) -> tuple[str, str | None]:
        if self._setup.detached:
            self._forgetting = self._forgetting or asyncio.create_task(self._forget_gone_drivers())
        return await super().socket()

    async def whereabouts(self) -> tuple[str, dict[str, str]]:
        """This actor's node, and the variables by which Ray gave it devices, such as CUDA_VISIBLE_DEVICES."""
        devices = {name: value for name, value in os.environ.items() if "_VISIBLE_" in name and value}
        return ray.get_runtime_context().get_node_id(), devices

    async def retain(self, driver: str, bound: int, living: set[int], resources: set[str], stored: set[str]) -> None:
        """Of this driver's objects with serial numbers below `bound`, only these are left. So too for the rest."""
        self._actor.services.resources.retain(driver, resources)
        await self.offload(self.unpacker.fetcher.retain, stored)
        await self._release(driver, lambda serial: serial < bound and serial not in living)

    async def _release(self, driver: str, is_gone: Callable[[int], bool]) -> None:
        def is_dead(text: str) -> bool:
            sender, serials = packing.origin_of(text)
            return sender == driver and any(map(is_gone, serials))

        self._actor.services.cache.discard(is_dead)
        await self.offload(self.unpacker.release, driver, is_gone)

    async def _forget_gone_drivers(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            for driver in await self.offload(self.unpacker.forget_silent, _DRIVER_GONE_SECONDS):
                self._actor.services.resources.retain(driver, set())
                await self._release(driver, lambda serial: True)
