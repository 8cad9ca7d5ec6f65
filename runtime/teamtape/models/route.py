"""How a server is reached: its address, the credentials, the proxy, and whom to trust."""

import base64
import functools
import html
import json
import ssl
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from teamtape.schema.errors import ConfigurationError

# A private authority travels with the model, since other nodes lack the file. A whole system's bundle is
# too large for the mail, and goes by its path.
_MAX_MAILED_CA_BYTES = 32_000
# Shorter values, such as the key "x" or the header value "true", would blank out ordinary words.
_MIN_CREDENTIAL_CHARS = 4
_MIN_VALUE_CHARS = 8


@dataclass(frozen=True)
class Route:
    shown_url: str
    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    proxy: str | None = field(repr=False)
    authority: str | Path | None = field(repr=False)
    """Certificates to trust besides the usual ones: their PEM text, or their file."""

    @classmethod
    def to(cls, base_url: str, path: str, headers: dict[str, str], proxy: str | None, ca: Path | None) -> "Route":
        parts = urlsplit(base_url)
        if login := _basic_login(base_url):
            headers = headers | {"authorization": f"Basic {login}"}
        host, full_path = parts.netloc.rpartition("@")[2], parts.path.rstrip("/").removesuffix(path) + path
        url = parts._replace(netloc=host, path=full_path, fragment="").geturl()
        return cls(without_secrets(url), url, headers, proxy, _authority(ca) if ca else None)


def without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def secrets_in(keys: Iterable[str | None], urls: Iterable[str | None], headers: Iterable[str]) -> set[str]:
    credentials = [key for key in keys if key]
    # A server may echo only the token of "Bearer token".
    values = [form for value in headers for form in (value, value.rpartition(" ")[2])]
    for url in filter(None, urls):
        parts = urlsplit(url)
        if login := _basic_login(url):
            password = parts.password or parts.username or ""
            credentials += [login, password, unquote(password)]
            values.append(unquote(parts.username or ""))
        values += [value for name, value in parse_qsl(parts.query) if name != "api-version"]
    return {each for each in credentials if len(each) >= _MIN_CREDENTIAL_CHARS} | {
        each for each in values if len(each) >= _MIN_VALUE_CHARS
    }


def redact(text: str, secrets: Iterable[str]) -> str:
    for form in sorted({form for secret in secrets for form in _echoes(secret)}, key=len, reverse=True):
        text = text.replace(form, "***")
    return text


@functools.lru_cache(maxsize=32)
def tls_context(authority: str | Path | None) -> ssl.SSLContext:
    import certifi

    context = ssl.create_default_context()
    # Some builds of Python, such as python.org's for macOS, come with no authorities at all.
    context.load_verify_locations(certifi.where())
    if isinstance(authority, Path):
        context.load_verify_locations(authority)
    elif authority is not None:
        context.load_verify_locations(cadata=authority)
    return context


def _authority(path: Path) -> str | Path:
    try:
        path = path.expanduser().absolute()
        small = path.stat().st_size <= _MAX_MAILED_CA_BYTES
        authority = path.read_text("ascii", "ignore") if small else path
        tls_context(authority)
    except (OSError, ValueError) as error:
        why = "it holds no PEM certificate" if isinstance(error, ValueError | ssl.SSLError) else error.strerror
        raise ConfigurationError(f"Cannot use {path} as the ca_bundle: {why}.") from None
    return authority


def _basic_login(url: str) -> str | None:
    parts = urlsplit(url)
    if not (parts.username or parts.password):
        return None
    return base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()


def _echoes(secret: str) -> Iterator[str]:
    """The forms in which a secret comes back in JSON, a URL or a page."""
    escaped = json.dumps(secret)[1:-1]
    yield from (secret, escaped, escaped.replace("/", "\\/"), html.escape(secret), quote(secret), quote(secret, ""))
