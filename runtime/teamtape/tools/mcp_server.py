"""Where an MCP server is, and which parts of that must not be shown."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import SecretStr

from teamtape.schema.errors import ConfigurationError

# Hiding a value such as "1" or "true" would only garble the message.
_MIN_SECRET_CHARS = 6

_Pairs = tuple[tuple[str, SecretStr], ...]


@dataclass(frozen=True)
class MCPServer:
    """A token may be anywhere in a command or an address, so only `label` is ever shown or fingerprinted."""

    label: str
    connect_timeout: float
    command: tuple[SecretStr, ...] = ()
    env: _Pairs = ()
    cwd: SecretStr | None = None
    url: SecretStr | None = None
    headers: _Pairs = ()

    @classmethod
    def over_stdio(
        cls, command: str | Sequence[str], env: Mapping[str, str], cwd: str | os.PathLike[str] | None, timeout: float
    ) -> Self:
        try:
            words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
        except ValueError:
            raise ConfigurationError("The command of MCPTools has a quote that is never closed.") from None
        if not words or re.match(r"\w+=", words[0]):
            raise ConfigurationError("The command of MCPTools must start with a program. Put variables in env=.")
        folder = None if cwd is None else SecretStr(os.path.abspath(cwd))
        return cls(os.path.basename(words[0]), timeout, tuple(map(SecretStr, words)), _hidden(env, "env"), folder)

    @classmethod
    def over_http(cls, url: str, headers: Mapping[str, str], timeout: float) -> Self:
        match = re.match(r"(https?://)(?:[^/?#]*@)?([^/?#@\s]+)", url)
        if match is None:
            raise ConfigurationError("The url of MCPTools must start with http:// or https:// and a host.")
        return cls(match[1] + match[2], timeout, url=SecretStr(url), headers=_hidden(headers, "headers"))

    def redact(self, text: str) -> str:
        """Take out of a message whatever the server or its client may have repeated of what it was given."""
        values = [value.get_secret_value() for _, value in (*self.env, *self.headers)]
        values += [word.get_secret_value() for word in self.command[1:]]
        if self.url is not None:
            address = urlsplit(self.url.get_secret_value())
            values += [address.password or "", address.path, *(value for _, value in parse_qsl(address.query))]
        # The token alone, of "Bearer token" or "--key=token".
        values += [re.split(r"[ =]", value, maxsplit=1)[-1] for value in values]
        for secret in sorted(values, key=len, reverse=True):
            if len(secret) >= _MIN_SECRET_CHARS:
                text = text.replace(secret, "***")
        return text


def _hidden(values: Mapping[str, str], option: str) -> _Pairs:
    for name, value in values.items():
        if not isinstance(value, str):
            raise ConfigurationError(f"MCPTools needs text for {option}[{name!r}], not {type(value).__name__}.")
    return tuple((name, SecretStr(value)) for name, value in sorted(values.items()))


def revealed(pairs: _Pairs) -> dict[str, str]:
    return {name: value.get_secret_value() for name, value in pairs}
