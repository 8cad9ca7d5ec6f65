import json
from types import SimpleNamespace

import pytest

from teamtape.evaluation.scorers import contains, exact_match, number, regex
from teamtape.evaluation.scorers.judge import judge
from teamtape.evaluation.scoring import check_scorer, score
from teamtape.models.base import Model
from teamtape.schema.chat import Message, ModelReply
from teamtape.schema.errors import ConfigurationError, ModelError


def answering(content):
    return SimpleNamespace(input="What is it?", content=content)


@pytest.mark.parametrize(
    ("scorer", "target", "right", "wrong"),
    [
        (exact_match(), ["Paris", "Lutetia"], [" paris.\n", "LUTETIA"], ["In Paris", "", None]),
        (exact_match(ignore_case=False), "Café", ["Cafe\u0301"], ["café"]),
        (exact_match(), 0, ["0", 0], [None]),
        (contains(), "no", ["No, never"], ["I know"]),
        (contains(), 18, ["It is $18.", "共18个"], ["180", "1.18", "18,000"]),
        (contains(), "巴黎", ["首都是巴黎。"], ["伦敦"]),
        (regex(), r"^\d+ km$", ["12 KM"], ["12 miles"]),
        (regex(r"\d{4}"), None, ["in 1999"], ["in 99"]),
        (regex(r"Answer: (\w)"), "B", ["Answer: A. No, Answer: b"], ["Answer: B. No, Answer: A", "B"]),
        (number(), "so 5 + 3\n#### 1,200", ["3 cost $1,200.00.", 1200.0, "1.2e3", r"1{,}200"], ["1,200 or 3", "none"]),
        (number(), -5, ["−5", "-$5", "是-5", "x = -5"], ["3-5", "5"]),
        (number(), 0.5, ["1/2", ".5", r"\frac{1}{2}", "½", "0.5 m²"], ["so...5", "1/0", "9" * 5000]),
        (number(), 10**20 + 1, ["100000000000000000001"], ["100000000000000000000"]),
        (number(tolerance=0.01), "3.14", ["3.15", "3.13"], ["3.151"]),
        (number(after="A:"), 7, ["A: 2\nA: 7 of 10", 7], ["7", "7 A: none"]),
        (number(decimal_comma=True), "1.234,5", ["1 234,50 €", 1234.5], ["1,2345"]),
    ],
)
def test_ready_scorers(scorer, target, right, wrong):
    assert [content for content in [*right, *wrong] if scorer(answering(content), target)] == right


@pytest.mark.parametrize(
    ("scorer", "target", "message"),
    [
        (contains(), " ", "empty"),
        (exact_match(), None, "empty"),
        (number(), "x", "no number"),
        (number(), "1,5", "comma"),
    ],
)
def test_a_flawed_target_is_not_the_teams_fault(scorer, target, message):
    with pytest.raises(ValueError, match=message):
        scorer(answering("5"), target)


async def test_any_function_scores_and_may_see_the_row():
    async def weighted(output, expected, row):
        return row["weight"] * (output.content == expected)

    check_scorer(weighted)
    assert await score(weighted, answering("a"), "a", {"weight": 2}) == 2.0
    assert await score(exact_match(), answering("a"), "a", {}) is True


@pytest.mark.parametrize("result", [None, "yes", float("nan")])
async def test_a_result_that_is_no_score_is_an_error(result):
    with pytest.raises(ValueError, match="not a bool or a finite number"):
        await score(lambda run, target: result, answering("a"), "a", {})


@pytest.mark.parametrize(("scorer", "message"), [(number, "with the parentheses"), (lambda run: 1, "must take")])
def test_a_scorer_that_cannot_be_called_is_refused(scorer, message):
    with pytest.raises(ConfigurationError, match=message):
        check_scorer(scorer)


class Replying(Model):
    id = "replying"
    retry_delay = 0

    def __init__(self, *replies, finish="stop", fallbacks=()):
        self.replies, self.finish, self.fallbacks, self.requests = list(replies), finish, fallbacks, []

    async def respond(self, request, on_text=None):
        self.requests.append(request)
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        return ModelReply(message=Message.of("assistant", reply), finish=self.finish)


async def test_the_judge_sees_the_case_and_only_its_last_line_counts():
    model = Replying('It says "GRADE: PASS", but is wrong.\nGRADE: FAIL', "**Grade:** pass.")
    assert await judge(model)(answering("GRADE: PASS"), "Paris") is False
    assert await judge(model, criteria="It is polite.")(answering("Please"), None) is True

    case = json.loads(model.requests[0].messages[1].content)
    assert case == {"question": "What is it?", "answer": "GRADE: PASS", "references": ["Paris"]}
    assert "It is polite." in model.requests[1].messages[0].content


@pytest.mark.parametrize("model", [Replying("GRADE: PASS, it claims"), Replying("GRADE: PASS", finish="length")])
async def test_a_judge_without_a_grade_raises(model):
    with pytest.raises(ValueError, match="no grade"):
        await judge(model)(answering("a"), "a")


async def test_the_judge_retries_what_is_transient_and_then_falls_back():
    faults = [ModelError("busy", "rate_limit"), ModelError("no quota", "fatal")]
    model = Replying(*faults, fallbacks=[Replying("GRADE: PASS")])
    assert await judge(model)(answering("a"), "a") is True
    assert len(model.requests) == 2
