"""From what a server complains of, to what is worth doing about it."""

import math
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from teamtape.schema.base import Json, as_text, json_or
from teamtape.schema.errors import ModelError, ModelFault

_MAX_QUOTED_CHARS = 300
# An error that comes with status 200, or in mid-stream, has only its code to go by.
_STATUS_OF_CODE = {"rate_limit|too_many_requests": 429, "authentication": 401, "permission": 403, "invalid|policy": 400}
_TOO_LONG = re.compile(
    r"context_length_exceeded|exceed_context_size|too_many_prompt_tokens|maximum (?:context|model|prompt) length"
    r"|(?:prompt|input|messages) (?:is )?too long"
    r"|exceed(?:s|ed)? (?:the )?(?:\w+ )?context (?:window|size|length|limit)"
    r"|input token count.{0,40}(exceeds)|longer than the context length|reduce the length of the messages"
    r"|request too large"
)
_NO_QUOTA = re.compile(r"insufficient_quota|insufficient (?:balance|credits)|credit balance|billing_hard_limit")
_BAD_KEY = re.compile(r"invalid_api_key|api key not valid|valid api key|incorrect api key")
_NO_MODEL = re.compile(
    r"model_not_found|deploymentnotfound|(?:invalid|unknown) model|not a valid model"
    r"|\bmodels?\b.{0,120}(not found|not exist)"
)
# Groq checks a model's call against the tool's schema, and reports one that fails as our mistake.
_BAD_CALL = re.compile("tool_use_failed")
_RETRY_DELAY = re.compile(r'"retryDelay": ?"(\d+(?:\.\d+)?)s"')


@dataclass
class Complaint(Exception):
    """A server's error, as it came. Its words may hold secrets, so it never leaves the adapter."""

    status: int
    words: str
    codes: str = ""
    retry_after: float | None = None
    should_retry: str | None = None
    asked: str = ""
    """The request's own words, in lower case. Where the server repeats them, they say nothing about the fault."""

    @classmethod
    def from_response(cls, status: int, headers: Mapping[str, str], text: str) -> "Complaint":
        complaint = cls.from_body(json_or(text, text))
        if 300 <= status < 400:
            complaint.words = headers.get("Location", "").partition("?")[0]
        return cls(status, complaint.words, complaint.codes, _retry_after(headers, text), headers.get("x-should-retry"))

    @classmethod
    def from_body(cls, body: Json) -> "Complaint":
        if isinstance(body, list) and body:  # Gemini wraps its error in a list
            body = body[0]
        error = (body.get("error") or body) if isinstance(body, dict) else body
        if not isinstance(error, dict):
            return cls(200, as_text(error))
        codes = " ".join(str(error[key]) for key in ("code", "type", "param", "status") if error.get(key)).lower()
        numbered = re.match(r"[45]\d\d\b", codes)
        named = (status for pattern, status in _STATUS_OF_CODE.items() if re.search(pattern, codes))
        words = as_text(error.get("message") or error.get("detail") or error)
        if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):  # OpenRouter's, from upstream.
            words += f": {as_text(metadata['raw'])}"
        return cls(int(numbered[0]) if numbered else next(named, 200), words, codes)

    def says(self, signs: re.Pattern[str]) -> bool:
        """In its codes, or in words of its own. Where a sign spans any text, a group marks the words that count."""
        found = (match[match.lastindex or 0] for match in signs.finditer(self.words[:4000].lower()))
        return bool(signs.search(self.codes)) or any(phrase not in self.asked for phrase in found)

    def as_error(self, who: str, key_variable: str, redact: Callable[[str], str]) -> ModelError:
        fault, cause, fix = self._diagnosis(key_variable)
        if self.should_retry == "false" and fault in ("transient", "rate_limit"):
            fault, fix = "invalid", "The server says that trying again will not help."
        status = "" if self.status == 200 else f" (HTTP {self.status})"
        # Secrets go before the text is cut, or the first half of one could stay.
        quote = quoted(redact(self.words))
        message = f"{who} {cause}{status}{f': {quote}' if quote else ''}. {fix}".strip()
        return ModelError(message, fault, self.retry_after if fault in ("transient", "rate_limit") else None)

    def _diagnosis(self, key_variable: str) -> tuple[ModelFault, str, str]:
        status, says = self.status, self.says
        if status == 402 or (status < 500 and says(_NO_QUOTA)):
            return "fatal", "has no quota left", "Add credit to the account, or use another key."
        if status == 413 or (status not in (401, 403) and says(_TOO_LONG)):
            return "context", "finds the request too long", "Shorten the input, or use a model with a larger context."
        if status == 429:
            return "rate_limit", "is rate limited", "Lower max_concurrency, or raise retries."
        if _BAD_CALL.search(self.codes):
            return "transient", "made a tool call that its server refuses", ""
        if status == 401 or (status < 500 and says(_BAD_KEY)):
            return "fatal", "refuses the API key", f"Set {key_variable}, or pass api_key=, to a valid key."
        if status == 403:
            return "fatal", "denies access", "Check that the API key may use this model."
        if status == 407:
            return "fatal", "is behind a proxy that wants a login", "Pass proxy='http://user:password@host:port'."
        if status < 500 and says(_NO_MODEL):
            return "fatal", "is unknown to the server", "Check the model's id."
        if status in (404, 405, 501):
            return "fatal", "is not found", "Check the id and base_url (often ending in /v1), and that it has this API."
        if 300 <= status < 400:
            return "fatal", "has moved", "Set base_url to the new address."
        if status in (200, 408, 409, 425) or status >= 500 or self.should_retry == "true":
            return "transient", "failed", ""
        return "invalid", "refuses the request", ""


def is_error(body: Json) -> bool:
    """Whether a body or an event that came with status 200 reports an error."""
    return bool(body.get("error")) or "error" in (body.get("object"), body.get("type"))


def quoted(text: str) -> str:
    """A server's words on one short line, without a page's markup."""
    text = text[:20_000]
    if text.lstrip().startswith("<"):
        text = re.sub(r"(?is)<(script|style)\b.*?(</\1>|$)|<[^<>]*>", " ", text)
    line = " ".join("".join(char if char.isprintable() else " " for char in text).split())
    return f'"{line[:_MAX_QUOTED_CHARS]}{"…" if len(line) > _MAX_QUOTED_CHARS else ""}"' if line else ""


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    from email.utils import parsedate_to_datetime

    readings: list[Callable[[], float]] = [
        lambda: float(headers["Retry-After-Ms"]) / 1000,
        lambda: float(headers["Retry-After"]),
        lambda: parsedate_to_datetime(headers["Retry-After"]).timestamp() - time.time(),
        lambda: float(_RETRY_DELAY.findall(body)[0]),  # Gemini gives it only there.
    ]
    for read in readings:
        with suppress(LookupError, ValueError, OverflowError):
            if math.isfinite(seconds := read()):
                return max(seconds, 0.0)
    return None
