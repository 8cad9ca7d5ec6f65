"""Files that declare a whole team."""

import json
import sys
from pathlib import Path

import pytest

from support import ROOT
from teamtape import ConfigurationError, Retry, RunStatus, SqliteDb, Team
from teamtape.protocols.registry import BUILT_IN
from teamtape.testing import ModelServer

SAMPLES = Path(__file__).parent / "samples"
ALONE = "team:\n  members: [{name: helper}]\n"


def test_a_team_with_no_script_runs(runtime):
    run = Team.from_config(SAMPLES / "team.yaml").run("What is the weather in Paris?")
    assert (run.content, run.rounds, run.approved) == ("Paris is cloudy. Take a coat.", 2, True)


@pytest.mark.parametrize("name", ["team.yaml", "team.json", "team.toml"])
def test_each_format_declares_the_same_team(name):
    team = Team.from_config(SAMPLES / name)
    [agent] = team.members[0].members
    assert team.description == "Écrit des notes, 写笔记."
    assert team.protocol.on_failure == {"writer": Retry(times=2, model=team.model, with_error=True), "*": "skip"}
    assert (agent.tools[0].idempotent, agent.tools[0].timeout) == (True, 120)
    assert list(agent.instructions) == ["Be brief.", "Name the city."]
    assert team.model.prices.output == 6


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_protocol_can_be_named(load, name):
    options = {"edges": [["a", "b"], {"source": "b", "target": "end", "contains": "A"}]} if name == "graph" else {}
    declared = json.dumps({"name": name, **options}).upper()
    text = f"team:\n  protocol: {declared}\n  members: [{{name: a}}, {{name: b}}, {{name: c}}]"
    assert load(text + "\n  reviewer: c").protocol == BUILT_IN[name](**options)


def test_names_of_members_and_models_take_any_case(load):
    team = load("""
        models: {Main: {type: Scripted, id: m1}}
        team:
          model: MAIN
          members: [{name: writer}, {name: Critic}]
          reviewer: critic
          protocol: {name: sequential, rework_to: WRITER, context: {critic: [Writer]}}
          allowed_protocols:
            careful: {name: hierarchical, supervisor: {instructions: Be strict.}}
    """)
    assert (team.model.id, team.reviewer, team.protocol.rework_to) == ("m1", "Critic", "writer")
    assert team.protocol.context["Critic"].sees == ("writer",)
    assert team.allowed_protocols["careful"].supervisor.instructions == "Be strict."


def test_a_script_in_the_file_and_a_db_beside_it(load, inline, tmp_path):
    team = load("""
        team:
          db: {db_file: tapes/desk.db, session_table: desk}
          model:
            type: scripted
            script:
              - {call: delegate_task_to_member, arguments: {member_id: helper, task: Count.}}
              - 42
          members:
            - {name: helper, model: {type: scripted, script: "Note: forty-two"}}
    """)
    run = team.run("How many?")
    assert (run.content, run.member_responses[0].content) == ("42", "Note: forty-two")
    assert SqliteDb(tmp_path / "tapes/desk.db", session_table="desk").get_run(run.run_id).content == "42"


def test_the_users_own_protocol_schema_hook_and_dependency(load, inline, tmp_path):
    (tmp_path / "own_parts.py").write_text(
        "from dataclasses import dataclass\n"
        "from pydantic import BaseModel\n"
        "from teamtape.protocols import Ask, Finish\n"
        "PRICE = 7\n"
        "class Quote(BaseModel):\n    total: int\n"
        "def shout(run_input):\n    run_input.input_content = run_input.input_content.upper()\n"
        "def seller(brief, run_context):\n"
        "    return {'total': brief.input.count('A') * run_context.dependencies['price'] * len(brief.task)}\n"
        "@dataclass\nclass Once:\n    copies: int\n"
        "    def decide(self, view):\n"
        "        return Finish(0) if view.steps else [Ask('seller', 'x' * self.copies)]\n"
    )
    team = load("""
        team:
          protocol: {name: own_parts.py:Once, copies: "2"}
          members: [own_parts:seller]
          output_schema: own_parts:Quote
          pre_hooks: own_parts:shout
          dependencies: {price: {import: own_parts:PRICE}}
    """)
    assert team.run("banana").content.total == 42


def test_two_folders_may_each_have_a_module_of_one_name(runtime, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for place in ("north", "south"):
        (tmp_path / place).mkdir()
        (tmp_path / place / f"steps_{runtime}.py").write_text(f"def where(brief):\n    return {place!r}\n")
        (tmp_path / place / "team.yaml").write_text(f"team: {{protocol: sequential, members: steps_{runtime}:where}}")
        assert Team.from_config(tmp_path / place / "team.yaml").run("Where?").content == place


def test_an_mcp_server(load):
    command = [sys.executable, str(ROOT / "tests/tools/shop_server.py")]
    team = load(f"{ALONE}  tools: [{{mcp: {{command: {command}, permission: shop, timeout: 1m}}}}]")
    assert {(tool.permission, tool.timeout) for tool in team.tools} == {("shop", 60)}


def test_a_key_comes_from_the_named_variable_and_no_other(load, inline, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-another-server")
    monkeypatch.setenv("DESK_TENANT", "tenant-1")
    with ModelServer(["Hello."], api_key="sk-desk") as server:
        keys = "api_key_env: DESK_KEY, extra_headers_env: {X-Tenant: DESK_TENANT}"
        text = f"{ALONE}  model: {{type: openai_responses, id: m, base_url: '{server.url}', {keys}}}"
        team = load(text)
        assert "DESK_KEY" in str(team.check())
        with pytest.raises(ConfigurationError, match=r"line 3: .*variable DESK_KEY, which is not set"):
            team.run("Hi")
        monkeypatch.setenv("DESK_KEY", "sk-desk")
        assert [each.run("Hi").status for each in (team, load(text))] == [RunStatus.completed] * 2
    assert not server.rejected
    assert {name.lower(): value for name, value in server.headers[0].items()}["x-tenant"] == "tenant-1"


@pytest.mark.parametrize(
    "line",
    [
        "model: {type: openai_chat, id: m, api_key: sk-SECRET}",
        "model: {id: m, api_key: sk-SECRET}",
        "model: {type: openai_chat, id: m, api_key_env: sk-SECRET}",
        "model: {type: openai_chat, id: m, api_key_env: gsk_SECRET0123456789abcdefghijkl}",
        "model: {type: openai_chat, id: m, extra_headers: {Authorization: Bearer SECRET}}",
        "model: {type: openai_chat, id: m, base_url: 'http://me:SECRET@127.0.0.1/v1'}",
        "db: postgresql://me:SECRET@127.0.0.1/tapes",
    ],
)
def test_a_secret_in_the_file_is_refused_and_not_repeated(load, line):
    with pytest.raises(ConfigurationError, match=r"line 3: .*environment variable") as raised:
        load(f"{ALONE}  {line}")
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("  tools: [faulty:anything]", r"line 3: Importing faulty raised ZeroDivisionError.*faulty.py, line 2"),
        ("  tools: [absent:anything]", "line 3: There is no module 'absent'"),
        ("  tools: [sound:serch]", "line 3: sound has no 'serch'. Did you mean 'search'"),
        ("  tools: [search]", "line 3: 'search' is not an import path"),
        ("  tools:\n    - sound: search", "line 4: .*with no space: sound:search"),
        ("  tools: [{function: sound:search, idempotant: true}]", "line 3: .*Did you mean 'idempotent'"),
        ("  model: mian\nmodels: {main: {type: scripted}}", "line 3: .*Did you mean 'main'"),
        ("  model:\n    type: openai_chat\n    id: m\n    temperature: 9", "line 6: .*bad temperature"),
        ("  model: {type: openai_chat}", "line 3: model needs the key 'id'"),
        ("models: {a: {type: scripted, fallbacks: [a]}}", "line 3: .*leads back to itself"),
        ("  reviewer: helpr", "line 3: The reviewer 'helpr' is not a member.*Did you mean 'helper'"),
        ("  completion: {require_reviewer_approval: true}", "requires a reviewer's approval, but has none"),
        ("  instructions:\n    - Note: be brief", "line 4: instructions must be text.*needs quotes"),
        ("  protocol: {name: sequential, on_failure: {tims: 2}}", "line 3: .*Did you mean 'times'"),
        ("  role: reviewer\n  replicas: 0", "line 4: replicas=0"),
        ("  protocol:\n    name: debate\n    rounds: -1", "line 5: Debate: rounds must be"),
        ("  protocol:\n    name: handoff\n    start: name", "line 5: Handoff: start cannot name"),
        ("  db: {db_url_env: NO_SUCH_URL}", "line 3: .*NO_SUCH_URL is not set"),
    ],
)
def test_faults_are_named(load, tmp_path, text, message):
    (tmp_path / "faulty.py").write_text("\n1 / 0\n")
    (tmp_path / "sound.py").write_text("def search(query: str): ...\n")
    with pytest.raises(ConfigurationError, match=message):
        load(ALONE + text)


CRM = """
from dataclasses import dataclass
from teamtape import tool

class Crm:
    def __init__(self):
        self.notes = []

    @tool
    def note(self, text: str) -> int:
        self.notes.append(text)
        return len(self.notes)

    def secret(self): ...

@dataclass
class Lead:
    name: str

crm, Counts = Crm(), list[int]

def scale(**arguments):
    return arguments["by"] * 2

def orders(run_context):
    return f"Serve {run_context.user_id}."
"""


def test_toolkits_schemas_and_instructions_from_code(load, runtime, tmp_path):
    (tmp_path / f"crm_{runtime}.py").write_text(CRM)
    team = load(
        """
        team:
          user_id: ada
          instructions: crm:orders
          input_schema: crm:Lead
          output_schema: crm:Counts
          model:
            type: scripted
            script:
              - [{call: note, arguments: {text: Hi}}, {call: scale, arguments: {by: 0}}]
              - {call: scale, arguments: {by: 4}}
              - "[1, 8]"
          tools:
            - crm:crm
            - function: crm:scale
              parameters: {type: object, properties: {by: {type: integer, minimum: 1}}, required: [by]}
          members: [{name: helper, tools: [{function: "crm:crm", requires_confirmation: true}]}]
        """.replace("crm:", f"crm_{runtime}:")
    )
    run = team.run({"name": "Bob"})
    assert (run.content, [each.result for each in run.tools]) == ([1, 8], [1, None, 8])
    assert "Serve ada." in run.messages[0].content
    assert [(each.name, each.requires_confirmation) for each in team.members[0].tools] == [("note", True)]
    with pytest.raises(ValueError, match="input_schema"):
        team.run({"nme": "Bob"})


def test_the_keys_for_long_conversations_and_from_agno(load):
    team = load("""
        models: {small: {type: scripted, id: small}}
        team:
          id: desk
          protocol: tasks
          instructions: 'Note: be brief'
          compaction: {max_tokens: 8000, model: small, instructions: Keep names.}
          max_tool_result_chars: 5000
          output_schema: {type: array, items: {type: integer}, minItems: 1}
          session_id: 7
          markdown: yes
          max_iterations: 4
          show_members_responses: yes
          store_member_responses: yes
          checkpoint: tool-batch
          telemetry: no
          members: [{id: helper, add_datetime_to_context: yes, timezone_identifier: UTC, compaction: 900}]
    """)
    compaction, [helper] = team.compaction, team.members
    assert (compaction.max_tokens, compaction.model.id, compaction.instructions) == (8000, "small", "Keep names.")
    assert (team.name, team.session_id, team.max_iterations, team.max_tool_result_chars) == ("desk", "7", 4, 5000)
    assert team.markdown and team.show_members_responses and team.instructions == "Note: be brief"
    assert team.output_schema == {"type": "array", "items": {"type": "integer"}, "minItems": 1}
    assert (helper.name, helper.add_datetime_to_context, helper.compaction.max_tokens) == ("helper", True, 900)
    with pytest.raises(ConfigurationError, match=r"line 1: .*'knowledge'. Give it a tool"):
        load("team: {knowledge: docs, members: [{name: a}]}")
