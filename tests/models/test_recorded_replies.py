"""Real providers' replies give the text, calls, token total or fault that their bodies state."""

import json

import pytest

from models.wire import Caller, fixed
from support import SHARED
from teamtape import Claude, Gemini, OpenAIChat, OpenAIResponses

REPLIES = SHARED / "data" / "provider_replies" / "replies.jsonl"


def chat(bodies):
    messages = [choice.get("message") or choice["delta"] for body in bodies for choice in body.get("choices", [])[:1]]
    text, calls = "", {}
    for message in messages:
        content = message.get("content") or message.get("refusal") or ""
        text += content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        for place, call in enumerate(message.get("tool_calls") or []):
            name, arguments = calls.get(index := call.get("index", place), ("", ""))
            calls[index] = name or call["function"]["name"], arguments + (call["function"].get("arguments") or "")
    totals = [
        usage["total_tokens"] for body in bodies if (usage := body.get("usage") or body.get("x_groq", {}).get("usage"))
    ]
    return (
        text,
        [(name, json.loads(arguments or "{}")) for name, arguments in calls.values()],
        totals[-1] if totals else 0,
    )


def responses(bodies):
    body = bodies[-1].get("response", bodies[-1])
    said = [item for item in body["output"] if item["type"] == "message" and item.get("phase") != "commentary"]
    text = "".join(part.get("text") or part.get("refusal") or "" for item in said for part in item["content"])
    calls = [
        (item["name"], json.loads(item["arguments"] or "{}"))
        for item in body["output"]
        if item["type"] == "function_call"
    ]
    return text, calls, (body.get("usage") or {}).get("total_tokens", 0)


def anthropic(bodies):
    whole = bodies[0].get("message", bodies[0])
    blocks, usage = [dict(block) for block in whole["content"]], dict(whole["usage"])
    for event in bodies[1:]:
        blocks += [event["content_block"]] if "content_block" in event else []
        usage |= {name: count for name, count in event.get("usage", {}).items() if count}
        for name in {"text", "partial_json"} & event.get("delta", {}).keys():
            blocks[event["index"]][name] = blocks[event["index"]].get(name, "") + event["delta"][name]
    calls = [
        (each["name"], json.loads(each.get("partial_json") or "null") or each["input"])
        for each in blocks
        if each["type"] == "tool_use"
    ]
    counted = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return (
        "".join(each["text"] for each in blocks if each["type"] == "text"),
        calls,
        sum(usage.get(name) or 0 for name in counted),
    )


def gemini(bodies):
    parts = [
        part
        for body in bodies
        for each in body.get("candidates", [])[:1]
        for part in each.get("content", {}).get("parts", [])
    ]
    calls = [(call["name"], call.get("args", {})) for part in parts if (call := part.get("functionCall"))]
    text = "".join(part.get("text", "") for part in parts if not part.get("thought"))
    return text, calls, bodies[-1].get("usageMetadata", {}).get("totalTokenCount", 0)


APIS = {
    "chat": (OpenAIChat, chat),
    "responses": (OpenAIResponses, responses),
    "anthropic": (Claude, anthropic),
    "gemini": (Gemini, gemini),
}


def fault_of(row, bodies):
    """With the words that say so. Some come with status 200."""
    if error := next((body["error"] for body in bodies if body.get("error")), None):
        status = error.get("status_code", error["code"]) if row["status"] == 200 else row["status"]
        fault = (
            "transient"
            if error["code"] == "tool_use_failed"
            else {400: "invalid", 404: "fatal", 429: "rate_limit"}[status]
        )
        return fault, error["message"][:60]
    status = bodies[-1].get("response", bodies[-1]).get("status")
    return ("transient", status) if status in ("queued", "in_progress", "cancelled") else None


@pytest.mark.parametrize("name", APIS)
async def test_every_recorded_reply(raw, name):
    if not REPLIES.exists():
        pytest.skip("shared data: ../shared is absent")
    kind, stated = APIS[name]
    rows = [row for row in map(json.loads, REPLIES.read_text().splitlines()) if row["api"] == name]
    assert len(rows) > 50
    raw.expects_vendor_fields, model = True, kind("m", base_url=raw.url, api_key="sk-0123456789")
    for number, row in enumerate(rows):
        ask = Caller(row["streamed"])
        raw.handler = fixed(row["body"], row["status"], "text/event-stream" if row["streamed"] else "application/json")
        data = [line[5:].strip() for line in row["body"].splitlines() if line.startswith("data:")] or [row["body"]]
        bodies = [json.loads(each) for each in data if each != "[DONE]"]
        if fault := fault_of(row, bodies):
            error = await ask.error(model)
            assert error.fault == fault[0] and fault[1] in str(error), number
            continue
        reply = await ask(model)
        calls = [(call.name, json.loads(call.arguments)) for call in reply.message.tool_calls]
        total = reply.usage.input_tokens + reply.usage.output_tokens if reply.usage else 0
        assert (reply.message.content or "", calls, total) == stated(bodies), number
        assert not ask.streamed or "".join(ask.heard) == (reply.message.content or ""), number
    assert len(raw.bodies) == len(rows)
