"""From an exchange that broke down, to what is worth doing about it."""

import errno
import socket
from collections.abc import Callable

import aiohttp

from teamtape.models.faults import quoted
from teamtape.models.replies import CutShort, TooLarge, Unreadable
from teamtape.schema.errors import ModelFault
from teamtape.schema.sizes import MAX_REPLY_CHARS

BREAKDOWNS = (aiohttp.ClientError, TimeoutError, CutShort, TooLarge, Unreadable)
_NOBODY_THERE = (errno.ECONNREFUSED, socket.EAI_NONAME)


def diagnose(error: Exception, has_answered: bool, redact: Callable[[str], str]) -> tuple[ModelFault, str]:
    """`has_answered` tells a server that is restarting, and worth waiting for, from a wrong address."""
    wrong_place: ModelFault = "transient" if has_answered else "fatal"
    match error:
        case TooLarge():
            return "invalid", f"sent a reply past the limit of {MAX_REPLY_CHARS:,} characters. Set max_output_tokens."
        case Unreadable():
            quote = quoted(redact(error.args[0]))
            return wrong_place, f"sent something that is not a model's reply: {quote}. Check base_url."
        case aiohttp.ClientConnectorCertificateError():
            why = getattr(error.certificate_error, "verify_message", "")
            return "fatal", f"has an untrusted certificate ({why}). For a private authority, pass ca_bundle=."
        case aiohttp.ClientSSLError():
            return wrong_place, "failed the TLS handshake. Check whether base_url should begin with http://."
        case aiohttp.ClientHttpProxyError():
            fault: ModelFault = "transient" if error.status >= 500 else "fatal"
            return fault, f"is refused by the proxy (HTTP {error.status}). Check the proxy's address and login."
        case aiohttp.ClientConnectorError():
            setting = "proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else "base_url"
            fault = wrong_place if error.errno in _NOBODY_THERE else "transient"
            why = "connection refused" if error.errno == errno.ECONNREFUSED else error.strerror or "no connection"
            return fault, f"cannot be reached ({why}). Check {setting}, and that its server is running."
        case aiohttp.InvalidURL():
            return "fatal", "is not a valid address. Check base_url and proxy."
        case TimeoutError():
            return "transient", "did not answer in time. If the model is just slow, raise its timeout."
    return "transient", "dropped the connection before its reply was whole."
