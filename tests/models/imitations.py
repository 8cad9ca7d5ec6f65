"""Anthropic's and Gemini's own APIs, served from a script. Each refuses what its documentation says that it refuses."""

import base64
import hashlib
import json
import re

from aiohttp import web

from teamtape import Claude, File, Gemini, Image, Message, ModelError
from teamtape.models import ModelRequest, Text, ToolCall, ToolSpec
from teamtape.testing import ModelServer
from teamtape.testing.scripted_model import checked, play, words

KEY = "sk-imitation-0123456789"
THOUGHT = "Let me think. "
_STATUS = {"transient": 500, "rate_limit": 429, "fatal": 403, "invalid": 400, "context": 413}


class Refusal(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Refusal(message)


def without(key, value):
    if isinstance(value, dict):
        return {name: without(key, item) for name, item in value.items() if name != key}
    return [without(key, item) for item in value] if isinstance(value, list) else value


def _attachment(media_type, data):
    return (
        File(content=base64.b64decode(data))
        if media_type == "application/pdf"
        else Image(url=f"data:{media_type};base64,{data}")
    )


class Imitation(ModelServer):
    _route = "/{path:.*}"
    account = "first"
    """Signatures hold only for the account that they were made for."""

    def sign(self, value):
        return base64.b64encode(
            hashlib.sha256(json.dumps([self.account, value], sort_keys=True).encode()).digest()
        ).decode()

    def model(self, id=None, **options):
        options = {"base_url": self.url.removesuffix("/v1"), "api_key": KEY, "retry_delay": 0.001} | options
        return self.kind(id or self.id, **options)

    async def _handle(self, http):
        body = await http.json()
        if (key := http.headers.get(self.key_header, "").removeprefix("Bearer ")) != KEY:
            return self.error(401, f"invalid key {key}")
        try:
            request = self.read(http, body)
        except Refusal as refusal:
            self.rejected.append(str(refusal))
            return self.error(400, str(refusal))
        self.bodies.append(body)
        self.headers.append(http.headers)
        self.requests.append(request)
        try:
            reply = await play(checked(self.script), request)
        except ModelError as error:
            return self.error(_STATUS[error.fault], str(error))
        if body.get("stream") or "stream" in http.path:
            lines = [
                f"event: {each.get('type')}\n" * ("type" in each) + f"data: {json.dumps(each)}\n\n"
                for each in self.events(reply, body)
            ]
            return web.Response(text="".join(lines), content_type="text/event-stream")
        return web.json_response(self.whole(reply, body))


class Anthropic(Imitation):
    kind, id, key_header = Claude, "claude-sonnet-5-5", "authorization"

    def __init__(self, script=None):
        super().__init__(script)
        self.cached = set()

    def error(self, status, message):
        return web.json_response(
            {
                "type": "error",
                "error": {"type": "api_error" if status >= 500 else "invalid_request_error", "message": message},
            },
            status=status,
        )

    def read(self, http, body):
        require(
            http.path == "/v1/messages" and "anthropic-version" in http.headers, "anthropic-version: header is required"
        )
        require(body.get("max_tokens", 0) > body.get("thinking", {}).get("budget_tokens", 0), "max_tokens is too small")
        require(
            json.dumps(body).count('"cache_control"') <= 4, "A maximum of 4 blocks with cache_control may be provided"
        )
        require(
            body.get("tools") or "tool_choice" not in body, "tool_choice may only be specified while providing tools"
        )
        require(
            body["messages"][0]["role"] == body["messages"][-1]["role"] == "user",
            "the conversation must end with a user message",
        )
        system = "".join(block["text"] for block in _blocks(body.get("system", [])))
        messages, waiting, seen = [Message.of("system", system)] * bool(system), [], set()
        for message in body["messages"]:
            blocks = _blocks(message["content"])
            require(
                blocks and all(block.get("text", "-").strip() for block in blocks),
                "text content blocks must be non-empty",
            )
            answered = [block.get("tool_use_id") for block in blocks[: len(waiting)]]
            require(
                set(answered) == set(waiting), "tool_use ids were found without tool_result blocks immediately after"
            )
            for block in blocks[: len(waiting)]:
                messages.append(
                    Message(
                        role="tool", parts=self._parts(_blocks(block["content"])), tool_call_id=block["tool_use_id"]
                    )
                )
            blocks = blocks[len(waiting) :]
            require(
                all(block["type"] != "tool_result" for block in blocks),
                "unexpected tool_use_id found in tool_result blocks",
            )
            calls = [
                ToolCall(id=each["id"], name=each["name"], arguments=json.dumps(each["input"]))
                for each in blocks
                if each["type"] == "tool_use"
            ]
            waiting = [call.id for call in calls]
            require(
                all(re.fullmatch(r"[\w-]+", id, re.ASCII) for id in waiting), "tool_use.id: String should match pattern"
            )
            require(not seen.intersection(waiting), "tool_use ids must be unique")
            seen.update(waiting)
            thoughts = [block for block in blocks if block["type"] == "thinking"]
            require(
                all(each["signature"] == self.sign(each["thinking"]) for each in thoughts),
                "Invalid `signature` in `thinking` block",
            )
            if blocks:
                reasoning = "".join(each["thinking"] for each in thoughts) or None
                messages.append(
                    Message(role=message["role"], parts=self._parts(blocks), tool_calls=calls, reasoning=reasoning)
                )
        turn = messages[max(at for at, message in enumerate(messages) if message.role == "user") + 1 :]
        if turn and body.get("thinking", {}).get("type") == "enabled":
            require(turn[0].reasoning, "Expected `thinking` or `redacted_thinking`, but found `tool_use`.")
        schema = body.get("output_config", {}).get("format", {}).get("schema")
        require(not schema or schema.get("additionalProperties") is False, "output_config.format.schema must be closed")
        tools = [
            ToolSpec(name=each["name"], description=each.get("description", ""), parameters=each["input_schema"])
            for each in body.get("tools", [])
        ]
        choice = body.get("tool_choice", {}).get("type", "auto")
        return ModelRequest(messages=messages, tools=tools, tool_choice=choice, output_schema=schema)

    def _parts(self, blocks):
        return [
            Text(text=block["text"])
            if "text" in block
            else _attachment(block["source"]["media_type"], block["source"]["data"])
            for block in blocks
            if block["type"] in ("text", "image", "document")
        ]

    def _usage(self, reply, body):
        """A prompt is cached up to each mark, and a later one reads the longest of those that it begins with."""
        blocks = [*body.get("tools", []), *_blocks(body.get("system", []))]
        blocks += [block for message in body["messages"] for block in _blocks(message["content"])]
        prefixes = [
            json.dumps(without("cache_control", blocks[:end]), sort_keys=True) for end in range(1, len(blocks) + 1)
        ]
        marked = [each for each, block in zip(prefixes, blocks, strict=True) if "cache_control" in block]
        marked += prefixes[-1:] if "cache_control" in body else []
        read = max((len(each) for each in prefixes if marked and each in self.cached), default=0)
        written = max([read, *map(len, marked)]) - read
        self.cached.update(marked)
        counts = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        return counts | {"input_tokens": len(prefixes[-1]) - read - written + 3, "output_tokens": 20}

    def whole(self, reply, body):
        thinks = body.get("thinking", {}).get("type") in ("enabled", "adaptive")
        content = [{"type": "thinking", "thinking": THOUGHT, "signature": self.sign(THOUGHT)}] * thinks
        content += [{"type": "text", "text": reply.message.content}] * bool(reply.message.content)
        content += [
            {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)}
            for call in reply.message.tool_calls
        ]
        stop = {"length": "max_tokens", "refusal": "refusal"}.get(
            reply.finish, "tool_use" if reply.message.tool_calls else "end_turn"
        )
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": content,
            "stop_reason": stop,
            "usage": self._usage(reply, body),
        }

    def events(self, reply, body):
        whole = self.whole(reply, body)
        yield {
            "type": "message_start",
            "message": whole | {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 1}},
        }
        for index, block in enumerate(whole["content"]):
            if (kind := block["type"]) == "tool_use":
                empty, deltas = (
                    {"input": {}},
                    [("input_json", "partial_json", each) for each in words(json.dumps(block["input"]))],
                )
            else:
                empty, deltas = {kind: ""}, [(kind, kind, each) for each in words(block[kind])]
            if kind == "thinking":
                empty["signature"] = ""
                deltas.append(("signature", "signature", block["signature"]))
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            for name, field, piece in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": {"type": f"{name}_delta", field: piece}}
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": {"output_tokens": 20}}
        yield {"type": "message_stop"}


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _decoded(text):
    return base64.urlsafe_b64decode(text.replace("+", "-").replace("/", "_") + "==")


class Google(Imitation):
    kind, id, key_header = Gemini, "gemini-3-flash-preview", "x-goog-api-key"
    _UNSIGNED = (b"skip_thought_signature_validator", _decoded("skip_thought_signature_validator"))

    def error(self, status, message):
        return web.json_response(
            {"error": {"code": status, "message": message, "status": "INVALID_ARGUMENT"}}, status=status
        )

    def read(self, http, body):
        require(
            re.fullmatch(r"/v1beta/models/[\w.-]+:(generateContent|streamGenerateContent)", http.path), "no such method"
        )
        contents, config = body["contents"], body.get("generationConfig", {})
        require(
            contents[0]["role"] == contents[-1]["role"] == "user", "Please ensure that requests end with a user role"
        )
        system = "".join(part["text"] for part in body.get("systemInstruction", {}).get("parts", []))
        messages, waiting = [Message.of("system", system)] * bool(system), []
        turn = max(
            at
            for at, each in enumerate(contents)
            if each["role"] == "user" and any("text" in part for part in each["parts"])
        )
        for at, content in enumerate(contents):
            require(content["parts"], "contents.parts must not be empty")
            results = [part["functionResponse"] for part in content["parts"] if "functionResponse" in part]
            require(
                [each["name"] for each in results] == [call.name for call in waiting],
                "Each function call part needs one function response part",
            )
            for call, result in zip(waiting, results, strict=True):
                [value] = result["response"].values()
                said = Text(text=value if isinstance(value, str) else json.dumps(value))
                messages.append(
                    Message(role="tool", parts=[said, *self._parts(result.get("parts", []))], tool_call_id=call.id)
                )
            made = [part for part in content["parts"] if "functionCall" in part]
            require(
                not made or contents[at - 1]["role"] == "user",
                "Please ensure that function call turn comes immediately after a user turn",
            )
            if made and at > turn:
                require(
                    "thoughtSignature" in made[0], "Function call is missing a thought_signature in functionCall parts."
                )
            if signature := made and made[0].get("thoughtSignature"):
                own = _decoded(self.sign({name: made[0]["functionCall"][name] for name in ("name", "args")}))
                require(_decoded(signature) in (own, *self._UNSIGNED), "Corrupted thought signature.")
            waiting = [
                ToolCall(
                    id=f"c{at}-{number}",
                    name=part["functionCall"]["name"],
                    arguments=json.dumps(part["functionCall"]["args"]),
                )
                for number, part in enumerate(made)
            ]
            if (parts := self._parts(content["parts"])) or waiting:
                messages.append(
                    Message(role="user" if content["role"] == "user" else "assistant", parts=parts, tool_calls=waiting)
                )
        declared = [each for tool in body.get("tools", []) for each in tool["functionDeclarations"]]
        tools = [
            ToolSpec(
                name=each["name"],
                description=each.get("description", ""),
                parameters=each.get("parameters_json_schema") or each["parametersJsonSchema"],
            )
            for each in declared
        ]
        mode = body.get("toolConfig", {}).get("functionCallingConfig", {}).get("mode")
        schema = config.get("responseJsonSchema")
        require(
            not (schema and tools and mode != "NONE"),
            "Function calling with a response mime type: 'application/json' is unsupported",
        )
        return ModelRequest(
            messages=messages, tools=tools, tool_choice="none" if mode == "NONE" else "auto", output_schema=schema
        )

    def _parts(self, parts):
        found = []
        for part in parts:
            if blob := part.get("inlineData") or part.get("inline_data"):
                found.append(
                    _attachment(
                        blob.get("mimeType") or blob["mime_type"], base64.b64encode(_decoded(blob["data"])).decode()
                    )
                )
            elif "text" in part and not part.get("thought"):
                found.append(Text(text=part["text"]))
        return found

    def whole(self, reply, body):
        thinking = body.get("generationConfig", {}).get("thinkingConfig", {})
        parts = [{"text": THOUGHT, "thought": True}] * bool(
            thinking.get("include_thoughts") or thinking.get("includeThoughts")
        )
        parts += [{"text": word} for word in words(reply.message.content)]
        for number, call in enumerate(reply.message.tool_calls):
            made = {"name": call.name, "args": json.loads(call.arguments)}
            parts.append({"functionCall": made} | ({} if number else {"thoughtSignature": self.sign(made)}))
        finish = {"length": "MAX_TOKENS", "refusal": "SAFETY"}.get(reply.finish, "STOP")
        usage = {
            "promptTokenCount": 100,
            "cachedContentTokenCount": 40,
            "candidatesTokenCount": 20,
            "thoughtsTokenCount": 30,
            "totalTokenCount": 150,
        }
        return {
            "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": finish}],
            "usageMetadata": usage,
            "modelVersion": self.id,
        }

    def events(self, reply, body):
        whole = self.whole(reply, body)
        *parts, last = whole["candidates"][0]["content"]["parts"] or [{"text": ""}]
        for part in parts:
            yield {"candidates": [{"content": {"role": "model", "parts": [part]}}], "modelVersion": self.id}
        yield whole | {"candidates": [whole["candidates"][0] | {"content": {"role": "model", "parts": [last]}}]}
