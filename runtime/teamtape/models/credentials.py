"""Finding a model's credentials, and masking them. They are masked wherever they appear, so nothing else may count."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import parse_qsl, unquote, urlsplit

_MIN_CHARS = 4
_LONGEST_WORD = 15


# Names are matched as lower-case words joined by hyphens.
_ORDINARY_NAME = re.compile(
    r"(^|-)(idempotency|cache|routing|partition|shard|affinity|websocket)-?key$"
    r"|(^|-)(id|name|type|method|mode|version|user|email|agent|title|referr?er|origin|host|beta|tenant|org"
    r"|organi[sz]ation|project|workspace|model|deployment|region|traceparent|tracestate|baggage)$"
)
_CREDENTIAL_NAME = re.compile(
    r"(^|-)(auth|authorization|authentication|bearer|jwt|sig|pass|pwd|sid|credentials?)(-|$)"
    r"|((?<!port)key|token|secret|password|passwd|passphrase|signature)(-|$)"
)
_SESSION_COOKIE = re.compile("sess", re.IGNORECASE)
_SCHEME = re.compile(r"(bearer|basic|token|api-?key) +(\S+)", re.IGNORECASE)
_KEY_FORM = re.compile(r"\b[sr]k[-_][\w-]{8,}|\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", re.IGNORECASE)

# What people pass to a server that needs no key, such as "sk-no-key-required" and "lm-studio".
_PLACEHOLDER_WORD = re.compile(
    r"no|not|none|null|empty|dummy|fake|placeholder|unused|ignored|any(thing)?|your|change(me)?|replace"
    r"|local(host)?|ollama|vllm|llama(cpp|file)?|(lm)?studio|x{3,}"
)
_FILLER_WORD = re.compile(
    r"sk|lm|cpp|openai|api|(api)?key|token|a|is|me|for|here|goes|real|value|string|server|model|test|set|used"
    r"|need(ed)?|required|necessary|applicable"
)


def secrets_in(keys: Iterable[object], urls: Iterable[str | None], headers: Mapping[str, str]) -> set[str]:
    found = [key for key in keys if isinstance(key, str)]
    found += [secret for url in urls if url for secret in _in_url(url)]
    found += [secret for name, value in headers.items() for secret in _in_header(name, value.strip())]
    return set(filter(is_secret, found))


def is_secret(credential: str) -> bool:
    """False for a plain word or a placeholder, which an answer may well hold for reasons of its own."""
    if len(credential) < _MIN_CHARS:
        return False
    if len(credential) <= _LONGEST_WORD and re.fullmatch(r"[A-Za-z][a-z]+|[A-Z]+", credential):
        # A compound such as "mysecretkey" is no word.
        is_compound = re.fullmatch(r"(?i).+(secret|apikey|token|password)|.*secret(key|value|pass|token).*", credential)
        return bool(is_compound)
    words = [word for word in re.findall(r"[a-z]+|\d+", credential.lower()) if not _FILLER_WORD.fullmatch(word)]
    return not (words and all(map(_PLACEHOLDER_WORD.fullmatch, words)))


def basic_login(url: str) -> str | None:
    parts = urlsplit(url)
    if not (parts.username or parts.password):
        return None
    return base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()


def _in_url(url: str) -> Iterator[str]:
    parts = urlsplit(url)
    if login := basic_login(url):
        user, password = parts.username or "", parts.password or parts.username or ""
        yield from (login, password, unquote(password))
        if parts.password and not is_secret(password):
            yield f"{user}:{password}"
        if _looks_random(user):
            yield unquote(user)
    yield from (value for name, value in parse_qsl(parts.query) if _is_credential(name, value))


def _in_header(name: str, value: str) -> Iterator[str]:
    if name.lower() == "cookie":
        for cookie, _, content in (pair.strip().partition("=") for pair in value.split(";")):
            if not content or _SESSION_COOKIE.search(cookie) or _is_credential(cookie, content):
                yield content.strip('"') or cookie
    elif _is_credential(name, value):
        # The scheme is no secret, and a server may echo the token without it.
        token = value.rpartition(" ")[2]
        yield token
        if not _SCHEME.fullmatch(value):
            yield value


def _is_credential(name: str, value: str) -> bool:
    words = "-".join(re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])", name)).lower()
    if _ORDINARY_NAME.search(words):
        return False
    return bool(_CREDENTIAL_NAME.search(words) or _SCHEME.fullmatch(value)) or _looks_random(value)


def _looks_random(value: str) -> bool:
    """Words and dates seldom change between letters and digits, or between cases, and generated keys often do."""
    for run in re.findall(r"[A-Za-z0-9]{16,}", value):
        pieces = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", run)
        if len(pieces) >= 5 and len(run) / len(pieces) < 4:
            return True
    return bool(_KEY_FORM.search(value))


def without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
