"""How model servers differ: the features of a request that some lack, how they say so, and which are known to.

A server is known by `server=`, its address or the model's id. Of any other, each feature is tried until it is refused.
"""

import functools
import re
from dataclasses import dataclass
from enum import Enum
from urllib.parse import urlsplit


class Feature(Enum):
    """Its name in an error, and the words by which a server refuses it."""

    native_schema = (
        "native output schemas",
        r"response_format|json_schema|text\.format|json mode|response.mime.type|grammar|output_(?:config\.)?format",
    )
    stream_usage = "usage in streams", r"stream_options|include_usage"
    encrypted_reasoning = (
        "encrypted reasoning",
        r"encrypted content is not supported|reasoning\.encrypted_content|\binclude\b(?:['\"`]| enc)",
    )
    # The last two are Anthropic's and Gemini's, for reasoning that was signed for another account or prompt.
    stored_reasoning = (
        "stored reasoning",
        r"invalid_encrypted_content|item with id .{0,200} not found|without its required"
        r"|invalid .signature. in .thinking. block|block is bound to a different conversation"
        r"|(?:corrupted|invalid) thought.signature",
    )
    # https://platform.claude.com/docs/en/build-with-claude/extended-thinking#extended-thinking-with-tool-use
    thinking_after_plain_calls = "thinking after calls made without it", r"expected .thinking. or .redacted_thinking."
    # https://ai.google.dev/gemini-api/docs/thought-signatures
    unsigned_calls = "calls without a signature", r"missing a thought.signature"
    # https://api-docs.deepseek.com/guides/thinking_mode#tool-calls
    calls_without_reasoning = "calls without reasoning", r"reasoning_content.{0,80}(passed back|missing|required)"
    # mistralai/mistral-common, protocol/instruct/validator.py, and the chat templates of Mistral and Gemma.
    roles_in_any_order = "roles that do not alternate", r"roles must alternate|unexpected role .\w+. after role"
    long_call_ids = "long call ids", r"tool call id was|call ids should be alphanumeric"
    # Gemma 3's template knows only users and the model.
    tool_messages = "tool messages", r"roles must alternate"
    # https://console.groq.com/docs/tool-use: a call under tool_choice="none" fails the whole request.
    forbidden_tools = "tools that may not be called", r"tool choice is none"
    max_tokens = "max_tokens", r"max_completion_tokens. instead"
    max_completion_tokens = (
        "max_completion_tokens",
        r"(?:extra|unrecognized|unknown|unsupported)\W?(?!value).{0,80}(max_completion_tokens)",
    )
    # vllm-project/vllm#39929, ollama/ollama#13750. Nothing is refused: the schema's grammar just allows no call.
    schema_with_tools = "an output schema beside tools", r"function calling with a response mime type"
    pdf = "PDF files", "(?!)"

    def __init__(self, label: str, signs: str) -> None:
        self.label, self.signs = label, re.compile(signs)


# Ollama ignores max_completion_tokens (ollama/ollama, openai/openai.go), and Mistral refuses it.
_OFF_OPENAI = frozenset({Feature.schema_with_tools, Feature.max_completion_tokens})
_NEW_CAP = frozenset({Feature.max_tokens})


@dataclass(frozen=True)
class Server:
    hosts: str = "(?!)"
    ids: str = "(?!)"
    lacks: frozenset[Feature] = frozenset()
    usual: frozenset[Feature] = _OFF_OPENAI
    """What any model lacks there."""


SERVERS = {
    "openai": Server(hosts=r"api\.openai\.com", usual=_NEW_CAP),
    "azure": Server(hosts=r"(openai|cognitiveservices|services\.ai)\.azure\.com", usual=_NEW_CAP),
    "anthropic": Server(usual=frozenset()),
    "gemini": Server(
        r"(generativelanguage|aiplatform)\.googleapis\.com", "gemini", frozenset({Feature.unsigned_calls})
    ),
    "deepseek": Server(r"deepseek\.com", "deepseek-(v4|reasoner)", frozenset({Feature.calls_without_reasoning})),
    "mistral": Server(
        r"mistral\.ai",
        r"m[ia]\w*[sx]tral|codestral|devstral|pixtral",
        frozenset({Feature.roles_in_any_order, Feature.long_call_ids}),
    ),
    "gemma": Server(ids="gemma", lacks=frozenset({Feature.roles_in_any_order})),
    "groq": Server(hosts=r"groq\.com", lacks=frozenset({Feature.forbidden_tools, Feature.pdf})),
    **dict.fromkeys(("vllm", "ollama", "llama.cpp"), Server(lacks=frozenset({Feature.pdf}))),
    **dict.fromkeys(("openrouter", "litellm"), Server()),
}
# OpenAI's reasoning models refuse max_tokens, through a gateway too.
_REASONING_IDS = re.compile(r"(^|/)(gpt-[5-9]|o\d(-|$))")


@functools.lru_cache(maxsize=256)
def lacking(server: str | None, url: str, model_id: str) -> frozenset[Feature]:
    """What this server and model are known to lack. A name takes the place of what the address would tell."""
    host, model_id = urlsplit(url).hostname or "", model_id.lower()
    found = [SERVERS[server]] if server else [each for each in SERVERS.values() if re.search(f"({each.hosts})$", host)]
    lacks = found[0].usual if found else _OFF_OPENAI
    found += [each for each in SERVERS.values() if re.search(each.ids, model_id)]
    if _REASONING_IDS.search(model_id):
        lacks = lacks - {Feature.max_completion_tokens} | _NEW_CAP
    return lacks.union(*(each.lacks for each in found))
