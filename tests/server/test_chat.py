"""The real openai SDK as the client."""

import openai
import pytest
from pydantic import BaseModel

from server.serving import NO_TLS, clerk
from support import POPULATION, QUESTION, WEATHER, Dictation, said, travel_team
from teamtape import Agent, Message, Model, ModelError, OutputCheckError, Team, tool
from teamtape.models import ModelReply
from teamtape.testing import ScriptedModel, call

ASK = [{"role": "user", "content": QUESTION}]


def sdk(http, user="ann"):
    transport = openai.DefaultHttpxClient(verify=NO_TLS, trust_env=False)
    return openai.OpenAI(base_url=f"{http.url}/v1", api_key=user, http_client=transport)


def pieces(client, model, **options):
    for chunk in client.chat.completions.create(model=model, messages=ASK, stream=True, **options):
        if chunk.choices and chunk.choices[0].delta.content:
            yield chunk.choices[0].delta.content


def test_a_team_is_a_model(inline, serve, db, caplog):
    client = sdk(serve(travel_team(ScriptedModel(), db)))
    assert [each.id for each in client.models.list()] == [client.models.retrieve("travel-team").id]
    whole = client.chat.completions.create(model="travel-team", messages=ASK, temperature=0.2, user="bob")
    with client.chat.completions.stream(
        model="travel-team", messages=ASK, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    for completion in (whole, streamed):
        run, [choice] = db.get_run(completion.id), completion.choices
        assert (choice.message.content, choice.finish_reason) == (f"{WEATHER} {POPULATION}", "stop")
        assert (run.user_id, run.metrics.model_calls) == ("ann", 6)
        assert (completion.usage.prompt_tokens, completion.usage.total_tokens) == (
            run.metrics.input_tokens,
            run.metrics.total_tokens,
        )
    assert "'temperature' has no effect" in caplog.text


def test_the_whole_conversation_reaches_the_model(inline, serve, db):
    client = sdk(serve(Agent(name="a", model=ScriptedModel(lambda request: said(request)), db=db)))
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "I am Ann."}]},
    ]
    first = client.chat.completions.create(model="a", messages=messages).choices[0].message
    first.content = "Hello, Ann."
    second = client.chat.completions.create(model="a", messages=[*messages, first, *ASK]).choices[0].message
    assert "Be brief." in second.content and second.content.endswith(f"I am Ann.\nHello, Ann.\n{QUESTION}")


@pytest.mark.parametrize("kind", ["agent", "summary"])
def test_an_answer_that_nothing_can_withhold_comes_as_it_is_written(inline, serve, db, ledger, kind):
    words = ["One ", "two ", "three."]
    team = Agent(name="a", model=Dictation(ledger, words), db=db)
    if kind == "summary":
        member = Agent(name="member", model=ScriptedModel(["A draft."]))
        team = Team([member], name="a", protocol="sequential", summary_instructions="Sum up.", model=team.model, db=db)
    heard = []
    for piece in pieces(sdk(serve(team)), "a"):
        heard.append(piece)
        ledger.open(f"word{len(heard)}")
    assert heard == words


def test_no_draft_and_nothing_that_a_gate_withholds_is_content(inline, serve, db):
    class City(BaseModel):
        name: str

    def redact(run_output):
        run_output.content = run_output.content.replace("secret", "***")

    def refuse():
        raise OutputCheckError("Not for you.")

    def judge(brief):
        return False

    secret, look = ScriptedModel(["The secret is out."]), tool(lambda: "here", name="look")
    rejecting = {"protocol": "sequential", "reviewer": "judge", "require_reviewer_approval": True}
    teams = [
        Agent(name="preamble", model=ScriptedModel([["Let me look. ", call("look")], "Found."]), tools=[look], db=db),
        Agent(name="redacted", model=secret, post_hooks=[redact], db=db),
        Agent(name="typed", model=ScriptedModel(["No JSON.", {"name": "多"}]), output_schema=City, db=db),
        Agent(name="refused", model=secret, post_hooks=[refuse], db=db),
        Team(
            [Agent(name="a"), judge], name="rejected", model=secret, summary_instructions="Sum up.", db=db, **rejecting
        ),
    ]
    client = sdk(serve(*teams))
    assert ["".join(pieces(client, team.name)) for team in teams[:3]] == ["Found.", "The *** is out.", '{"name": "多"}']
    for team in teams[3:]:
        with pytest.raises(openai.APIError, match="it is stopped") as raised:
            next(pieces(client, team.name))
        assert db.get_run(raised.value.body["run_id"]).name == team.name


class BreakingOff(Model):
    id, retry_delay = "breaking", 0.001

    def __init__(self, ledger, second):
        self.ledger, self.second = ledger, second

    async def respond(self, request, on_text=None):
        self.ledger.add("attempt")
        if len(self.ledger.entries()) == 1:
            on_text("One ")
            await self.ledger.await_at()
            raise ModelError("The stream broke off.", "transient")
        on_text(self.second)
        return ModelReply(message=Message.of("assistant", self.second))


def test_a_reply_that_breaks_off_goes_on_if_the_retry_begins_alike(inline, serve, db, ledger):
    heard = pieces(sdk(serve(Agent(name="a", model=BreakingOff(ledger, "One two."), db=db))), "a")
    assert next(heard) == "One "
    ledger.open()
    assert list(heard) == ["two."]


def test_a_reply_that_breaks_off_is_an_error_if_the_retry_differs(inline, serve, db, ledger):
    heard = pieces(sdk(serve(Agent(name="a", model=BreakingOff(ledger, "Another."), db=db))), "a")
    assert next(heard) == "One "
    ledger.open()
    with pytest.raises(openai.APIError, match="is withdrawn") as raised:
        next(heard)
    assert db.get_run(raised.value.body["run_id"]).content == "Another."


def test_a_run_without_an_answer_is_an_error_that_names_it_and_is_not_retried(inline, serve, db, ledger):
    http = serve(clerk(db, ledger), Agent(name="down", model=ScriptedModel([ModelError("Down.")]), db=db))
    for name, status, code in (("clerk", 409, "run_paused"), ("down", 502, "run_error")):
        with pytest.raises(openai.APIStatusError) as raised:
            sdk(http).chat.completions.create(model=name, messages=ASK)
        [run] = db.get_runs(name=name)
        assert (raised.value.status_code, raised.value.code) == (status, code) and run.run_id in raised.value.message
    for error, user, options in (
        (openai.AuthenticationError, "nobody", {}),
        (openai.NotFoundError, "ann", {"model": "gpt"}),
        (openai.UnprocessableEntityError, "ann", {"n": 2}),
        (openai.UnprocessableEntityError, "ann", {"tools": [{"type": "function", "function": {"name": "f"}}]}),
    ):
        with pytest.raises(error):
            sdk(http, user).chat.completions.create(**{"model": "clerk", "messages": ASK} | options)


def test_the_same_messages_from_the_same_user_regenerate_in_one_call(inline, serve, db):
    team = travel_team(ScriptedModel(), db)
    first, second, plain = serve(team, regenerate_repeats=True), serve(team, regenerate_repeats=True), serve(team)

    def calls(http, user="ann", **options):
        completion = sdk(http, user).chat.completions.create(**{"model": team.name, "messages": ASK} | options)
        return db.get_run(completion.id).metrics.model_calls

    assert [calls(first), calls(second), calls(first), calls(plain)] == [6, 1, 1, 6]
    assert [calls(first, "bob"), calls(first, user="ann", messages=[{"role": "user", "content": "And Rome?"}])] == [
        6,
        6,
    ]
    streamed = list(pieces(sdk(second), team.name))
    assert "".join(streamed) == f"{WEATHER} {POPULATION}" and db.get_runs()[0].metrics.model_calls == 1


def test_a_repeat_pays_nobody_twice(inline, serve, db, ledger):
    http = serve(clerk(db, ledger), regenerate_repeats=True)
    ask = {"model": "clerk", "messages": [{"role": "user", "content": "Pay 7."}]}
    [run_id] = {http.refused(409, "POST", "/v1/chat/completions", **ask)["run_id"] for _ in "12"}
    rulings = [{"id": db.get_run(run_id).requirements[0].id, "decision": "confirmed"}]
    http.ok("POST", f"/teams/clerk/runs/{run_id}/continue", "boss", requirements=rulings)
    assert "Paid 7" in sdk(http).chat.completions.create(**ask).choices[0].message.content
    assert ledger.entries() == [7]


def test_an_idempotency_key_makes_one_run(inline, serve, db):
    http, once = serve(Agent(name="a", model=ScriptedModel(), db=db)), {"Idempotency-Key": "k"}
    ids = [
        sdk(http, user).chat.completions.create(model="a", messages=ASK, extra_headers=once).id
        for user in ("ann", "ann", "bob")
    ]
    assert ids[0] == ids[1] != ids[2] and len(db.get_runs()) == 2
