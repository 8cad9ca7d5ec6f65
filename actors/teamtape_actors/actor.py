"""What every actor has: a mailbox, and one handler for each message that it takes."""

from collections.abc import Callable
from typing import Any, ClassVar

from teamtape.mail.mailbox import Mailbox
from teamtape.schema.messages import Notify, R, Request


class Actor:
    outlives_senders: ClassVar[bool] = False
    """Whether work goes on after whoever asked for it has gone."""

    def __init__(self, process: Callable[[Any], Any]) -> None:
        """`process` is given the actor, where it has started, and returns its connection to that place."""
        methods = (item for kind in type(self).__mro__ for item in vars(kind).items())
        self._handlers = {method.takes: getattr(self, name) for name, method in methods if hasattr(method, "takes")}
        self.mailbox = Mailbox(self.handle, self.outlives_senders)
        self.process = process(self)

    async def handle(self, message: Request[R], notify: Notify) -> R:
        if (handler := self._handlers.get(type(message))) is None:
            raise ValueError(f"{type(self).__name__} does not take the message {type(message).__name__}.")
        reply: R = await handler(message, notify)
        return reply

    # Ray calls only these three.

    async def exchange(self, sender: str, token: str, number: int, mail: str) -> tuple[str, str]:
        return await self.mailbox.exchange(sender, token, number, mail)

    async def control(self, method: str, *arguments: object) -> Any:
        """A question for the process and not the actor, such as its id."""
        return await getattr(self.process, method)(*arguments)

    async def pulse(self) -> Any:
        """Called on a thread of its own."""
        return self.process.pulse()
