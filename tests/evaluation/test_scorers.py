from types import SimpleNamespace

import pytest

from teamtape.evaluation.scorers import contains, exact_match, number, regex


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
