"""Where an MCP server is, and which parts of that must not be shown."""

import functools
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote

from pydantic import SecretStr

from teamtape.schema.errors import ConfigurationError

# Hiding a value such as "1" or "true" would only garble the message.
_MIN_SECRET_CHARS = 6
_SECRET_NAME = re.compile(
    r"(key|token|secret|pass(word|wd|phrase)?|_pwd|credentials?|authorization|bearer|cookie|signature"
    r"|(\b|_)(auth|pat|sig))(?![a-z])(?!.*(file|path|dir|url|type|mode|name|method|provider|header)$)",
    re.IGNORECASE,
)
# Such as "production", "PostgreSQL", "python3", "4o" or "2030". A generated token has parts that are none of these.
_WORD = re.compile(r"(?:[A-Z]?[a-z]{2,20}+){1,4}[A-Z]{0,4}\d{0,2}|[A-Z]{1,15}\d{0,2}|\d{1,5}|\w{0,3}")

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
        refusal = functools.partial(ConfigurationError, option="command")
        try:
            words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
        except ValueError:
            raise refusal("The command of MCPTools has a quote that is never closed.") from None
        if not words or re.match(r"\w+=", words[0]):
            raise refusal("The command of MCPTools must start with a program. Put variables in env=.")
        folder = None if cwd is None else SecretStr(os.path.abspath(cwd))
        return cls(os.path.basename(words[0]), timeout, tuple(map(SecretStr, words)), _hidden(env, "env"), folder)

    @classmethod
    def over_http(cls, url: str, headers: Mapping[str, str], timeout: float) -> Self:
        if (match := re.match(r"(https?://)(?:[^/?#]*@)?([^/?#@\s]+)", url)) is None:
            raise ConfigurationError(
                "The url of MCPTools must start with http:// or https:// and a host.", option="url"
            )
        return cls(match[1] + match[2], timeout, url=SecretStr(url), headers=_hidden(headers, "headers"))

    def redact(self, text: str) -> str:
        """Take out of a message whatever the server or its client may have repeated of what it was given."""
        words = [word.get_secret_value() for word in self.command]
        given = [*revealed(self.env).items(), *revealed(self.headers).items()]
        given += [(before if before.startswith("-") else "", word) for before, word in itertools.pairwise(words)]
        given += [("", self.url.get_secret_value())] if self.url else []
        secrets = {secret for name, value in given for secret in _secrets_in(name, value)}
        for secret in sorted(secrets | set(map(unquote, secrets)), key=len, reverse=True):
            if len(secret) >= _MIN_SECRET_CHARS:
                text = re.sub(rf"\b{secret}\b" if secret.isalpha() else re.escape(secret), "***", text)
        return text


def _secrets_in(name: str, value: str) -> Iterator[str]:
    """The parts of a value that are named as credentials, or are not made of words."""
    if re.match(r"[/~.]", value) and os.path.exists(os.path.expanduser(value)):
        return
    if _SECRET_NAME.search(name):
        # The token alone, of "Bearer token" or "session=token".
        yield from (value, *re.findall(r"(?:^\w+ +|=)([^\s;]+)", value))
    elif address := re.match(r"[\w+]+://(?:([^/?#@:]*)(?::([^/?#]*))?@)?[^/?#]*(.*)", value):
        yield address[2] or ""
        for part in (address[1] or "", *re.split("[/?&#]", address[3])):
            yield from _secrets_in("", part)
    elif pair := re.fullmatch(r"([\w.-]+)(?:=|: *)([^=].*)", value):
        yield from _secrets_in("", pair[1])
        yield from _secrets_in(pair[1], pair[2])
    elif len(parts := re.split(r"[\s\"',{}]+", value)) > 1:  # A shell's command line, or JSON.
        parts = [part for part in parts if part != ":"]
        for before, part in itertools.pairwise(["", *parts]):
            yield from _secrets_in(before.rstrip(":"), part)
    elif not re.match(r"(~|\.*)/[\w./-]*$", value) and not all(map(_WORD.fullmatch, re.split(r"[\W_]", value))):
        yield value


def _hidden(values: Mapping[str, str], option: str) -> _Pairs:
    for name, value in values.items():
        if not isinstance(value, str):
            raise ConfigurationError(f"MCPTools needs text for {option}[{name!r}], not {type(value).__name__}.")
    return tuple((name, SecretStr(value)) for name, value in sorted(values.items()))


def revealed(pairs: _Pairs) -> dict[str, str]:
    return {name: value.get_secret_value() for name, value in pairs}
