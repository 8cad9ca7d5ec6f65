"""How a server is reached: its address, the credentials, the proxy, and whom to trust."""

import functools
import html
import json
import re
import ssl
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, urlsplit

from teamtape.models.credentials import basic_login
from teamtape.schema.errors import ConfigurationError

# A private authority travels with the model, since other nodes lack the file. A whole system's bundle is
# too large for the mail, and goes by its path.
_MAX_MAILED_CA_BYTES = 32_000
# A shorter secret, such as the key "1234", may be part of an ordinary word or number.
_DISTINCT_CHARS = 8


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
        if login := basic_login(base_url):
            headers = headers | {"authorization": f"Basic {login}"}
        host, full_path = parts.netloc.rpartition("@")[2], parts.path.rstrip("/").removesuffix(path) + path
        url = parts._replace(netloc=host, path=full_path, fragment="").geturl()
        return cls(without_secrets(url), url, headers, proxy, _authority(ca) if ca else None)


def without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def redact(text: str, secrets: Iterable[str]) -> str:
    for form in sorted({form for secret in secrets for form in _echoes(secret)}, key=len, reverse=True):
        if len(form) >= _DISTINCT_CHARS:
            text = text.replace(form, "***")
        else:
            text = re.sub(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", "***", text)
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


def _echoes(secret: str) -> Iterator[str]:
    """The forms in which a secret comes back in JSON, a URL or a page."""
    escaped = json.dumps(secret)[1:-1]
    yield from (secret, escaped, escaped.replace("/", "\\/"), html.escape(secret), quote(secret), quote(secret, ""))
