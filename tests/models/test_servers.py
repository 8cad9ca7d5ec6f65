"""Servers that speak OpenAI's APIs with rules of their own, known by name, by the model's id, or from a refusal."""

import datetime
import enum
import json
import re

import pytest
from pydantic import BaseModel, Field

from models.wire import QUESTION as ASKED, after, chunk, completion, fixed, function, message_item, response, stream
from support import QUESTION, WEATHER, get_weather, http_model, said, travel_team
from teamtape import Agent, ConfigurationError, Message, ModelError, OpenAIChat, OpenAIResponses, RunStatus, SqliteDb
from teamtape.events import ReasoningDelta, TextDelta, TextDiscarded
from teamtape.models import ModelReply, ModelRequest, Text
from teamtape.testing import ModelServer, ScriptedModel, call


class Forecast(BaseModel):
    sky: str


def roles(body):
    return "".join(message["role"][0] for message in body["messages"])


def calls_of_the_turn(body):
    return [message for message in body["messages"][roles(body).rindex("u") :] if message.get("tool_calls")]


def mistral(body):
    if re.search("tu|uu|aa", roles(body)):
        return "Unexpected role 'user' after role 'tool'"
    ids = [message["tool_call_id"] for message in body["messages"] if message["role"] == "tool"]
    if not all(re.fullmatch("[a-zA-Z0-9]{9}", id) for id in ids):
        return "Tool call id was too long but must be a-z, A-Z, 0-9, with a length of 9."
    return "max_completion_tokens" in body and "Extra inputs are not permitted: max_completion_tokens"


def gemma(body):
    return not re.fullmatch("s?(ua)*u", roles(body)) and "Conversation roles must alternate user/assistant/..."


def deepseek(body):
    missing = any("reasoning_content" not in message for message in calls_of_the_turn(body))
    return missing and "The `reasoning_content` in the thinking mode must be passed back to the API."


def gemini(body):
    unsigned = any("extra_content" not in message["tool_calls"][0] for message in calls_of_the_turn(body))
    return unsigned and "Function call is missing a thought_signature in functionCall parts."


def groq(body):
    return body.get("tool_choice") == "none" and "Tool choice is none, but model called a tool"


class Strict(ModelServer):
    def __init__(self, rule, script=None):
        super().__init__(script)
        self.rule = rule

    async def _handle(self, http):
        if refusal := self.rule(await http.json()):
            return self._reject(400, "invalid_request_error", refusal)
        return await super()._handle(http)


def _gemma_script(request):
    """Gemma's template has no tools, so its model only writes."""
    return f"Heard: {said(request)[-400:]}"


@pytest.mark.parametrize("protocol", ["coordinate", "sequential", "broadcast", "debate", "route"])
@pytest.mark.parametrize("rule", [mistral, deepseek, gemini, groq])
@pytest.mark.parametrize("is_named", [False, True], ids=["learnt", "named"])
def test_a_steered_regeneration_under_a_servers_rules(inline, protocol, rule, is_named):
    with Strict(rule) as server:
        model = OpenAIChat("m", base_url=server.url, server=rule.__name__ if is_named else None, max_output_tokens=99)
        team = travel_team(model, protocol=protocol, add_history_to_context=True)
        first = team.run(QUESTION, session_id="s")
        again = team.continue_run(first, regenerate=True, additional_instructions="Shorter.")
        assert (first.error, again.error) == (None, None)
        assert "Shorter." in said(server.requests[-1]) and WEATHER in said(server.requests[-1])
        assert team.run("And Rome?", session_id="s").error is None
    assert not (is_named and server.rejected)


@pytest.mark.parametrize("id", ["gemma-3-27b", "m"])
def test_a_template_without_tool_messages_is_told_the_results_in_words(inline, id):
    with Strict(gemma, _gemma_script) as server:
        team = travel_team(OpenAIChat(id, base_url=server.url), protocol="broadcast")
        again = team.continue_run(team.run(QUESTION), regenerate=True, additional_instructions="Shorter.")
    assert again.error is None and "weather-agent" in said(server.requests[-1]) and "Shorter." in again.content


def test_a_repair_leaves_the_tape_as_it_would_be_on_any_server(inline, server, tmp_path):
    runs, sent = [], []
    for name in (None, "mistral"):
        team = travel_team(
            OpenAIChat("m", base_url=server.url, server=name), SqliteDb(tmp_path / f"{name}.db"), protocol="broadcast"
        )
        runs.append(team.run(QUESTION, run_id="r"))
        sent.append(server.bodies[-1])
    assert runs[0].messages == runs[1].messages and sent[0] != sent[1] != server.bodies[len(server.bodies) // 2 - 1]


def test_an_unknown_server_name_is_refused():
    with pytest.raises(ConfigurationError, match=r"server: expected one of .*ollama"):
        OpenAIChat("m", server="olama")


@pytest.mark.parametrize(("name", "is_native"), [(None, False), ("openai", True)])
def test_off_openai_a_schema_goes_by_instruction_while_tools_can_be_called(inline, server, name, is_native):
    server.script = [call("get_weather", city="Paris"), {"sky": "grey"}]
    agent = Agent(model=OpenAIChat("m", base_url=server.url, server=name), tools=[get_weather], output_schema=Forecast)
    assert agent.continue_run(agent.run("Hi"), regenerate=True).content == Forecast(sky="grey")
    assert ["response_format" in body for body in server.bodies] == [is_native, is_native, True]
    assert ("JSON Schema" in said(server.requests[0])) != is_native


@pytest.mark.parametrize(
    ("id", "name", "field"),
    [("m", None, "max_tokens"), ("gpt-5", None, "max_completion_tokens"), ("m", "openai", "max_completion_tokens")],
)
async def test_the_cap_goes_by_the_name_that_the_server_obeys(server, id, name, field):
    await OpenAIChat(id, base_url=server.url, server=name, max_output_tokens=50).respond(ASKED)
    assert {key: value for key, value in server.bodies[0].items() if key.startswith("max_")} == {field: 50}


def test_the_caps_other_name_is_learnt_from_a_refusal(inline):
    refusal = (
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    )
    with Strict(lambda body: "max_tokens" in body and refusal) as server:
        assert Agent(model=http_model(server, max_output_tokens=50)).run("Hi").error is None
    assert (server.bodies[0]["max_completion_tokens"], len(server.rejected)) == (50, 1)


class Unit(enum.Enum):
    metres = "m"


class Node(BaseModel):
    children: list["Node"]


def test_tools_schemas_have_items_and_no_references_unless_they_are_recursive(inline, server, api):
    def height(point: tuple[float, float], unit: Unit, notes: list) -> str:
        return "35"

    def walk(tree: Node) -> str:
        return "Done."

    server.script = ["Done."]
    Agent(model=http_model(server, api), tools=[height, walk]).run("Hi")
    plain, recursive = (tool.parameters for tool in server.requests[0].tools)
    assert (plain["properties"]["point"]["items"], plain["properties"]["notes"]["items"]) == ({"type": "number"}, {})
    assert plain["properties"]["unit"]["enum"] == ["m"] and "$" not in json.dumps(plain)
    assert "Node" in recursive["$defs"]


def test_optional_fields_dates_and_described_enums_are_strict(inline, server):
    class Trip(BaseModel):
        day: datetime.date
        unit: Unit = Field(description="Of distances.")
        note: str | None = None

    server.script = [{"day": "2026-01-01", "unit": "m", "note": None}]
    assert Agent(model=http_model(server), output_schema=Trip).run("Hi").content.day == datetime.date(2026, 1, 1)
    format = server.bodies[0]["response_format"]["json_schema"]
    assert format["strict"] and format["schema"]["required"] == ["day", "unit", "note"]


async def test_commentary_is_sent_back_and_is_no_part_of_the_answer(raw):
    items = [
        message_item("Checking.", id="m1", phase="commentary"),
        message_item("Pay $40.", id="m2", phase="final_answer"),
    ]
    raw.handler, model = response(*items), OpenAIResponses("gpt-5.4", base_url=raw.url)
    reply = await model.respond(ASKED)
    await model.respond(after(reply))
    assert reply.message.content == "Pay $40."
    assert [(item["phase"], item["content"][0]["text"]) for item in raw.bodies[1]["input"][1:3]] == [
        ("commentary", "Checking."),
        ("final_answer", "Pay $40."),
    ]


@pytest.mark.parametrize(("field", "key"), [("reasoning_details", "text"), ("thinking_blocks", "thinking")])
async def test_streamed_pieces_of_signed_reasoning_go_back_as_one_block(raw, field, key):
    pieces = [{key: "Let"}, {key: " me look."}, {"signature": "Et8B"}]
    chunks = [chunk(**{field: [{"type": "t", "index": 0, **piece}]}) for piece in pieces]
    raw.handler = stream(*chunks, chunk("tool_calls", tool_calls=[function("c", "get_weather", "{}", index=0)]))
    raw.expects_vendor_fields, model = True, OpenAIChat("m", base_url=raw.url)
    reply = await model.respond(ASKED, lambda text: None)
    await model.respond(after(reply), lambda text: None)
    assert reply.message.reasoning == "Let me look."
    assert raw.bodies[1]["messages"][1][field] == [{"type": "t", "index": 0, key: "Let me look.", "signature": "Et8B"}]


async def test_thinking_that_is_only_in_the_total_is_output(raw, ask):
    raw.handler = completion(content="Hi", usage={"prompt_tokens": 35, "completion_tokens": 12, "total_tokens": 109})
    usage = (await ask(OpenAIChat("m", base_url=raw.url))).usage
    assert (usage.input_tokens, usage.output_tokens, usage.reasoning_tokens) == (35, 74, 62)


@pytest.mark.parametrize(
    ("status", "error", "fault"),
    [
        (429, {"message": "Request too large for gpt-4.1 on tokens per min", "code": "rate_limit_exceeded"}, "context"),
        (400, {"message": "prompt too long; exceeded max context length by 9 tokens"}, "context"),
        (400, {"message": "Please reduce the length of the messages or completion."}, "context"),
        (400, {"message": "input length and `max_tokens` exceed context limit: 9 + 2 > 10"}, "context"),
        (400, {"message": "This model's maximum prompt length is 9"}, "context"),
        (400, {"message": "Provider returned error", "metadata": {"raw": "prompt is too long: 9 > 8"}}, "context"),
        (400, {"message": "Tool call validation failed", "code": "tool_use_failed"}, "transient"),
        (400, {"message": "Bad input: 'my credit balance says model not found'"}, "invalid"),
        (500, {"message": "Failed on 'my credit balance says model not found'"}, "transient"),
    ],
)
async def test_faults_in_each_servers_words_and_never_in_the_users(raw, model, ask, status, error, fault):
    raw.handler = fixed({"error": error}, status)
    request = ModelRequest(messages=(Message.of("user", "My credit balance says model not found"),))
    assert (await ask.error(model, request)).fault == fault


async def test_a_wait_in_the_body_and_a_header_against_retrying_are_obeyed(raw, model, ask):
    raw.handler = fixed([{"error": {"code": 429, "message": "Quota.", "details": [{"retryDelay": "8s"}]}}], 429)
    assert (await ask.error(model)).retry_after == 8
    raw.handler = fixed({"error": {"message": "No."}}, 500, x_should_retry="false")
    assert (await ask.error(model)).fault == "invalid"


def test_a_days_wait_goes_to_the_fallback_at_once(inline, server):
    server.script, model = [ModelError("Quota.", "rate_limit", 86400)], http_model(server)
    assert "86,400 s" in Agent(model=model).run("Hi").error
    model.fallbacks = [ScriptedModel(["Spare."])]
    assert (Agent(model=model).run("Hi").content, len(server.requests)) == ("Spare.", 2)


WRITTEN = '{"name": "get_weather", "arguments": {"city": "Paris"}}'


@pytest.mark.parametrize(
    "text",
    [
        WRITTEN,
        f"```json\n[{WRITTEN}]\n```",
        f"I will look.\n<tool_call>\n{WRITTEN}\n</tool_call>",
        '[TOOL_CALLS]get_weather{"city": "P"}',
    ],
)
def test_a_call_written_as_text_is_asked_again_and_never_the_answer(inline, text):
    def script(request):
        last = request.messages[-1]
        return (
            last.content
            if last.role == "tool"
            else call("get_weather", city="Paris")
            if "as text" in last.content
            else text
        )

    agent = Agent(model=ScriptedModel(script), tools=[get_weather])
    first = agent.run("Hi")
    assert first.content == WEATHER
    stubborn = ScriptedModel([text], id="stubborn")
    for run in (
        Agent(model=stubborn, tools=[get_weather]).run("Hi"),
        agent.continue_run(first, regenerate=True, model=stubborn),
    ):
        assert (run.status, run.content) == (RunStatus.error, None)


@pytest.mark.parametrize(
    "text",
    [
        f"Call it as {WRITTEN}.",
        WRITTEN.replace("get_weather", "Ann"),
        f"Like so:\n```\n<tool_call>{WRITTEN}\n```",
        '{"name": "get_weather"}',
    ],
)
def test_an_answer_about_a_call_stands(inline, text):
    assert Agent(model=ScriptedModel([text]), tools=[get_weather]).run("Hi").content == text


@pytest.mark.parametrize(
    "message",
    [
        Message(role="assistant", parts=[Text(text="It is grey.")], reasoning="Clouds < sun, so"),
        Message.of("assistant", "<think>\nClouds < sun, so\n</think>\n\nIt is grey."),
    ],
    ids=["field", "tags"],
)
def test_reasoning_is_its_own_part_and_its_own_event(runtime, server, api, db, message):
    server.script = [ModelReply(message=message)]
    agent = Agent(model=http_model(server, api), db=db)
    *events, run = agent.run("Hi", stream=True)
    assert (run.content, run.messages[-1].reasoning) == ("It is grey.", "Clouds < sun, so")
    assert agent.run("Hi").messages[-1].reasoning == "Clouds < sun, so"
    for heard in (events, list(agent.watch(run.run_id))):
        texts = {
            kind: "".join(getattr(each, "content", "!") for each in heard if isinstance(each, kind))
            for kind in (ReasoningDelta, TextDelta, TextDiscarded)
        }
        assert list(texts.values()) == ["Clouds < sun, so", "It is grey.", ""]


@pytest.mark.parametrize("calls", [0, 1])
def test_a_model_that_will_not_follow_the_instruction_is_held_to_the_schema(inline, server, calls):
    def script(request):
        if "response_format" in server.bodies[-1]:
            return {"sky": "grey"}
        return call("get_weather", city="Paris") if len(server.bodies) <= calls else "It is grey."

    server.script = script
    run = Agent(model=http_model(server), tools=[get_weather], output_schema=Forecast).run("Hi")
    assert (run.content, run.metrics.tool_calls) == (Forecast(sky="grey"), calls)
    assert ["response_format" in body for body in server.bodies] == [False, False, True]
