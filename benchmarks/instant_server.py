"""A Chat Completions server that plays the travel team for any framework, at as little cost as it can.

    instant_server.py [SECONDS_PER_CALL [TOKENS [SPREAD]]]

With TOKENS, a streamed answer is that long, and each token is a write of its own, spread over the call's seconds.
A call's seconds vary by up to the share SPREAD.

It prints its address. `GET /calls` says how many calls it has answered.
"""

import asyncio
import json
import random
import re
import sys
from collections import deque

MEMBERS = ("weather-agent", "population-agent")
CITY = re.compile(r"City\d+")


def tool_calls(tools, city, number):
    made = []
    for tool in (each["function"] for each in tools):
        parameters = tool.get("parameters", {}).get("properties", {})
        arguments = {name: city if name == "city" else f"Look up {city}." for name in parameters}
        variants = [arguments | {"member_id": name} for name in MEMBERS] if "member_id" in parameters else [arguments]
        made += [{"name": tool["name"], "arguments": json.dumps(each)} for each in variants]
    return [{"id": f"call_{number}_{n}", "type": "function", "function": each} for n, each in enumerate(made)]


def answer(request, number):
    results, city = [], "City0"
    for message in reversed(request["messages"]):
        text = message.get("content") or ""
        text = text if isinstance(text, str) else " ".join(part.get("text", "") for part in text)
        if message["role"] == "tool":
            results.insert(0, text.replace("word ", ""))
        elif message["role"] == "user" and (named := CITY.search(text)):
            city = named[0]
            break
    if results or not request.get("tools"):
        return {"role": "assistant", "content": " ".join(results) or f"{city} is cloudy."}
    return {"role": "assistant", "content": None, "tool_calls": tool_calls(request["tools"], city, number)}


def completion(body, number):
    request = json.loads(body)
    message = answer(request, number)
    usage = {"prompt_tokens": len(body) // 4, "completion_tokens": 16, "total_tokens": len(body) // 4 + 16}
    choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    reply = {"id": "c", "created": 0, "model": request["model"], "usage": usage}
    if request.get("stream"):
        for index, call in enumerate(message.get("tool_calls", ())):
            call["index"] = index
        chunk = reply | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
        return "text/event-stream", [*padding(chunk, message), f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"]
    whole = reply | {"object": "chat.completion", "choices": [choice | {"message": message}]}
    return "application/json", [json.dumps(whole)]


def padding(chunk, message):
    token = chunk | {"usage": None, "choices": [{"index": 0, "delta": {"role": "assistant", "content": "word "}}]}
    return [f"data: {json.dumps(token)}\n\n"] * Connection.tokens if message["content"] else []


class Connection(asyncio.Protocol):
    calls = 0
    latency = spread = 0.0
    tokens = 0

    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        self.received += data
        head, found, body = self.received.partition(b"\r\n\r\n")
        declared = re.search(rb"(?i)content-length: *(\d+)", head)
        if not found or len(body) < (int(declared[1]) if declared else 0):
            return
        self.received = b""
        if head.startswith(b"GET"):
            self.send("application/json", [str(Connection.calls)], 0)
            return
        Connection.calls += 1
        self.send(*completion(body, Connection.calls), self.latency * random.uniform(1 - self.spread, 1 + self.spread))

    def send(self, kind, pieces, seconds):
        head = f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {sum(map(len, pieces))}\r\n\r\n"
        loop, waiting = asyncio.get_running_loop(), deque([head + pieces[0], *pieces[1:]])

        def write():
            if not self.transport.is_closing():
                self.transport.write(waiting.popleft().encode())
                if waiting:
                    loop.call_later(seconds / len(pieces), write)

        loop.call_later(seconds / len(pieces), write) if seconds else write()


async def main():
    Connection.latency = float(sys.argv[1]) if len(sys.argv) > 1 else 0
    Connection.tokens = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    Connection.spread = float(sys.argv[3]) if len(sys.argv) > 3 else 0
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0, backlog=8192)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
