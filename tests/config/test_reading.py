"""One team however its file is spelt, and errors that say where and what."""

import json

import pytest

from teamtape import ConfigurationError, Hierarchical, Limits, Team
from teamtape.testing import ScriptedModel

SHORT = """\
team:
  protocol: HIERARCHICAL
  limits:
    max_rounds: 3
    timeout_seconds: 90
    max_model_calls: 12
  completion:
    require_reviewer_approval: true
"""
LIMITS = {"max_rounds": 3, "timeout_seconds": 90, "max_model_calls": 12}
SHORT_JSON = json.dumps(
    {"team": {"protocol": "HIERARCHICAL", "limits": LIMITS, "completion": {"require_reviewer_approval": True}}},
    indent=1,
)
SHORT_TOML = """\
[team]
protocol = "HIERARCHICAL"  # max_rounds = 1

[team.limits]
max_rounds = 3
timeout_seconds = 90
max_model_calls = 12

[team.completion]
require_reviewer_approval = true
"""
FORMATS = {"team.yaml": SHORT, "team.json": SHORT_JSON, "team.toml": SHORT_TOML}


def writer(brief):
    return "A draft."


def reviewer(brief):
    return True


IN_CODE = {"members": [writer, reviewer], "reviewer": "reviewer", "model": ScriptedModel()}


def assert_is_the_short_team(team):
    assert team.protocol == Hierarchical()
    assert team.limits.chosen() == LIMITS
    assert (team.require_reviewer_approval, team.reviewer) == (True, "reviewer")


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "utf-32-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_short_file_as_any_editor_saves_it(load, name, encoding, newline):
    assert_is_the_short_team(load(FORMATS[name].replace("\n", newline).encode(encoding), name, **IN_CODE))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("HIERARCHICAL", "Hierarchical"),
        ("HIERARCHICAL", "{Name: hierarchical, max_revisions: '3'}"),
        ("team", "---\nTEAM"),
        ("max_rounds", "Max-Rounds"),
        ("max_rounds", "maxRounds"),
        ("HIERARCHICAL", "ｈｉｅｒａｒｃｈｉｃａｌ"),
        (" ", "\xa0"),
        (SHORT, f"```yaml\n{SHORT}```\n"),
        ("90", "90s"),
        ("90", "1m 30s"),
        ("90", "1.5 Minutes"),
        ("90", "'90'"),
        ("12", '"12"'),
        ("12", "012"),
        ("12", "12.0"),
        ("12", "1.2e1"),
        ("12", "1_2"),
        ("12", "１２"),
        ("true", "' ON '"),
        ("true", "'Yes'"),
        ("max_rounds: 3", "<<: {max_rounds: 3, max_model_calls: 99}"),
    ],
)
def test_spellings_that_make_no_difference(load, old, new):
    assert_is_the_short_team(load(SHORT.replace(old, new), **IN_CODE))


@pytest.mark.parametrize(("name", "line"), [("team.yaml", 4), ("team.json", 5), ("team.toml", 5)])
def test_a_misspelt_key_has_its_line_and_the_nearest_name(load, name, line):
    with pytest.raises(ConfigurationError, match=rf"{name}, line {line}: .*'max_ronds'. Did you mean 'max_rounds'"):
        load(FORMATS[name].replace("max_rounds", "max_ronds"), name, **IN_CODE)


@pytest.mark.parametrize(("name", "line"), [("team.yaml", 6), ("team.json", 7), ("team.toml", 7)])
@pytest.mark.parametrize("again", ["max_rounds", "MAX_ROUNDS"])
def test_a_repeated_key_has_its_line(load, name, line, again):
    with pytest.raises(ConfigurationError, match=rf"line {line}: '{again}' is repeated"):
        load(FORMATS[name].replace("max_model_calls", again), name, **IN_CODE)


def test_toml_knows_which_member_a_key_is_in(load):
    members = '[[team.members]]\nname = "a"\nrole = """\nreplicas = 1\n"""\nreplicas = 1\n'
    with pytest.raises(ConfigurationError, match="line 9: replicas must be a whole number"):
        load(members + '[[team.members]]\nname = "b"\nreplicas = "two"\n', "team.toml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("HIERARCHICAL", "HIERARCHAL", "line 2: protocol cannot be 'HIERARCHAL'. Did you mean 'hierarchical'"),
        ("HIERARCHICAL", "{name: hierarchical, max_revision: 2}", "line 2: .*Did you mean 'max_revisions'"),
        ("HIERARCHICAL", "{name: sequential, rework_to: editor}", "line 2: .*cannot name 'editor'"),
        ("HIERARCHICAL", "!!python/name:os.getcwd ''", "line 2: the tag .* is not supported"),
        ("  limits:\n  ", "", "line 4: this is not valid YAML"),
        ("    max_rounds", "\tmax_rounds", "line 4: YAML does not allow a tab"),
        ("  completion", "  max_steps: 1\n  completion", "line 7: .*belongs under 'limits'"),
        ("12", "-1", "line 6: .*max_model_calls=-1 is not allowed"),
        ("12", "1,200", "line 6: .*without commas"),
        ("12", "1.200", "line 6: max_model_calls must be a whole number"),
        ("12", "true", "line 6: max_model_calls must be a whole number"),
        ("12", "", "line 6: .*or none to lift the limit, and is empty"),
        ("90", "1:30", "line 5: .*such as 90s"),
        ("90", ".nan", "line 5: timeout_seconds must be a number"),
        ("true", "", "line 8: require_reviewer_approval must be true or false, and is empty"),
        ("true", "true\n---\nteam: {}", "line 10: a second document"),
    ],
)
def test_faults_are_named(load, old, new, message):
    with pytest.raises(ConfigurationError, match=message):
        load(SHORT.replace(old, new), **IN_CODE)


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
HOSTILE = {
    "aliases": ("team.yaml", BOMB, "limit of 100,000 values"),
    "long aliases": ("team.yaml", f"a: &a {'x' * 50_000}\nb: [{'*a, ' * 100}]", "4,000,000 characters"),
    "a cycle": ("team.yaml", "team: &t {members: [*t]}", "nested too deeply"),
    "deep json": ("team.json", "[" * 100_000, "nested too deeply"),
    "deep toml": ("team.toml", "a = " + "[" * 100_000, "nested too deeply"),
    "large": ("team.yaml", "#" * 1_000_001, "limit of 1,000,000 bytes"),
    "empty": ("team.yaml", " \n", "is empty"),
    "only comments": ("team.yaml", "# later", "needs the key 'team'"),
    "latin-1": ("team.yaml", b"team:\n  name: caf\xe9", "line 2: the text is not valid UTF-8"),
    "cut utf-16": ("team.yaml", "team:\n  name: a".encode("utf-16")[:-1], "line 2: the text is not valid UTF-16"),
    "a comma": ("team.json", '{"team": {},\n}', "remove the comma"),
    "a list": ("team.json", "[]", "must be a mapping"),
    "another format": ("team.ini", "[team]", r"ends in \.yaml"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_files_that_cannot_be_read_are_refused(load, case):
    name, content, message = HOSTILE[case]
    with pytest.raises(ConfigurationError, match=message):
        load(content, name)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigurationError, match=r"gone\.yaml: the file cannot be read: No such file"):
        Team.from_config(tmp_path / "gone.yaml")


def test_text_stays_as_typed(load):
    team = load("team: {name: no, role: 1.10, session_state: {land: NO, at: 1:30, n: 010, ok: true}}", **IN_CODE)
    assert (team.name, team.role) == ("no", "1.10")
    assert team.session_state == {"land": "NO", "at": "1:30", "n": 10, "ok": True}


def test_a_limit_is_lifted_by_a_word(load):
    assert load(SHORT.replace("12", "None"), **IN_CODE).limits.max_model_calls is None
    assert load(SHORT + "  num_history_runs: null", **IN_CODE).num_history_runs is None


def test_keywords_override_the_file(load):
    text = SHORT + "  members: [not_installed:anywhere]\n"
    team = load(text, **IN_CODE, protocol="sequential", limits=Limits(max_rounds=7), require_reviewer_approval=False)
    assert (team.protocol.name, team.require_reviewer_approval) == ("sequential", False)
    assert team.limits.chosen() == LIMITS | {"max_rounds": 7}
    with pytest.raises(ConfigurationError, match=r"^Team has no keyword 'reviewr'"):
        load(SHORT, reviewr="reviewer")
