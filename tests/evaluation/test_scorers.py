import random
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from teamtape.evaluation.scorers import contains, exact_match, expressions, number, regex
from teamtape.schema.errors import ConfigurationError


class Place(BaseModel):
    city: str
    floors: list[int]


def answering(content):
    return SimpleNamespace(input="What is it?", content=content)


@pytest.mark.parametrize(
    ("scorer", "target", "right", "wrong"),
    [
        (exact_match(), ["Paris", "Lutetia"], [" paris.\n", "LUTETIA"], ["In Paris", "", None]),
        (exact_match(ignore_case=False), "Café", ["Cafe\u0301"], ["café"]),
        (exact_match(), 0, ["0", 0], [None]),
        (exact_match(), 3.0, ["3", "3.", "3.00", 3], ["3 or 4", "-3", "003", [3], '"3"', "1e" + "9" * 30]),
        (exact_match(), 1, [1.0], [True, "true"]),
        (exact_match(), "007", ["007"], [7, "7"]),
        (exact_match(), "1.10", ["1.10"], [1.1, "1.1"]),
        (exact_match(), "52", ["５２"], ["5²"]),
        (exact_match(), {"a": 1, "b": None}, [{"b": None, "a": 1.0}, '```json\n{"b":null,"a":1}\n```'], [{"a": 1}]),
        (exact_match(), {"a": [1]}, ['{"a":[1]}'], [{"a": [True]}, {"a": ["1"]}, {"a": 1}, "[" * 5000]),
        (exact_match(), '{"floors": [1], "city": "Oslo"}', [Place(city="oslo", floors=[1])], [{"city": "Oslo"}]),
        (exact_match(), Place(city="Oslo", floors=[1]), [{"floors": [1.0], "city": "Oslo"}], ["Oslo"]),
        (exact_match(), ["a", "b"], ["a", ["a", "b"], '["a","b"]'], [["a"], '["a"]', ["b", "a"], ["a", "b", "c"]]),
        (exact_match(), [[1, 2], [2, 1]], [[2, 1]], [1, [1]]),
        (exact_match(), "[1, 2]", [[1, 2], "[1,2]"], [1, "2"]),
        (exact_match(), [1, None], [[1, None]], [None, "", [1]]),
        (exact_match(), [], [[], "[]"], ["", None, [0]]),
        (contains(), 5.0, ["5", "1, 5, 9", "(5)", "**5**", "- 5\n- 3", "a 5-year plan", "5/day", "3-5 or 5"], ["5²"]),
        (contains(), "-5", ["It is −5."], ["3-5", "-5.5"]),
        (contains(), "GPT", ["GPT-4"], []),
        (contains(), "Apollo 11", ["Apollo\n11 (1969)"], ["Apollo 11.5"]),
        (contains(), {"a": 1, "b": 2}, [{"b": 2, "a": 1}], [{"a": 1}]),
        (regex(), 2.5, ["2.5"], ["225", "12.5"]),
        (regex(r"Answer: (\d+)"), 5.0, ["Answer: 5."], ["Answer: 5/8", "Answer: 5,000", "Answer: 5 million"]),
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
        (exact_match(), float("nan"), "empty"),
        (contains(), [], "empty"),
        (regex(r"no (match)"), None, "empty"),
        (regex(), "(", "not a regular expression"),
        *[(number(), target, "no number") for target in ["12:30", "3-5", "2x", r"(3, \pi)", "9^{9^{9^9}}"]],
    ],
)
def test_a_flawed_target_is_not_the_teams_fault(scorer, target, message):
    with pytest.raises(ValueError, match=message):
        scorer(answering("5"), target)


PLAIN = {
    3.5: ["3 1/2", "3½", r"\boxed{3\frac{1}{2}}", r"3 \frac12", "7/2", "3.5%"],
    -3.5: ["-3 1/2", "–3.5", "—3.5", "－３.５", "− 3.5", "negative 3.5", r"\dfrac{-7}{2}", r"-\boxed{3.5}"],
    10000: [r"10,\!000", r"10\,000", "10 000", "10k", "1万", "$10 thousand", r"1 \times 10^{4}", {"n": r"10\,000"}],
    0.002: ["2e-3", "2×10⁻³", "2 x 10^-3"],
    12: [r"\boxed{12}\text{ cm}^2", "12 m/s^2", r"12^\circ", "12 m2", r"\boxed{x = 12} after 3 tries", "5 + 7 = 12"],
}


def test_plain_numbers_need_no_extra_and_the_rest_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify.parser", None)
    expressions._parse.cache_clear()
    assert [text for value, texts in PLAIN.items() for text in texts if not number()(answering(text), value)] == []
    assert not any(number()(answering(text), 8) for text in ["5 + 3", "3-8", "x^8"])
    for answer, target in [(r"7\sqrt{2}", 2), ("2", r"\sqrt{4}")]:
        with pytest.raises(ConfigurationError, match=r"teamtape\[math\]"):
            number()(answering(answer), target)


@pytest.mark.parametrize(
    ("target", "right", "wrong"),
    [
        (r"3\sqrt{2}", [r"so $\sqrt{18}$.", "3√2", "3*sqrt(2)"], [r"7\sqrt{2}", "2", "4.2426"]),
        (r"\frac{\pi}{2}", ["π/2", r"0.5\pi"], [r"\frac{\sqrt{3}}{2}", r"1/2\pi"]),
        (18, ["2(3)^2", r"6\sqrt[3]{27}"], [r"\sqrt{-324}", "0^{-1}", r"0^{-\pi}"]),
        (2**200, ["2^{200}", "4¹⁰⁰"], ["2^{200}+1"]),
        (64, ["(2^3)^2"], ["2^3^2"]),
        (9, [], ["9^{9^{9^9}}", r"\sqrt[9^{9^9}]{9}", r"\pi^{9e999}", "9e999999999", "9^{" * 500 + "9" + "}" * 500]),
    ],
)
def test_notation_is_read_on_a_worker_thread(target, right, wrong):
    with ThreadPoolExecutor(2) as pool:
        marks = list(pool.map(lambda text: number()(answering(text), target), [*right, *wrong]))
    assert marks == [True] * len(right) + [False] * len(wrong)


def test_no_notation_passes_on_a_fragment():
    forms = r"""-A | –A | A/B | A B/C | A½ | A\frac{B}{C} | \frac{A}{B} | \frac{A}{x} | \frac{\text{cost}}{A} | A.B
        | A,000 | A\,000 | A 000 | AeB | A \times 10^{B} | A^B | A² | x^A | Ax | x + A | A\sqrt{B} | √A | A\pi | A-B
        | A – B | A to B | between A and B | A% to B% | A:B | A/B/C | A-B-C | A.B.C | vA.B | A million | Ak | $AM
        | A \pm B | A + B | A × B | \log A | \binom{A}{B} | A_B | A.\overline{B} | A hours B minutes | A and a half
        | A + Bi | \boxed{A!} | (A + B)/C"""
    frames = ["@", "The answer is @.", "**@**", "So $@$", r"\[ \boxed{@} \]", "(about @ metres)", "答案是@。"]
    scorers = [number(), number(after=">>"), contains(), regex(), regex(r"(\d+)")]
    chance = random.Random(0)
    for form in [form.strip() for form in forms.split("|")] * 2:
        parts = dict(zip("ABC", chance.sample([13, 17, 19, 23, 29, 31, 37], 3), strict=True))
        notation = "".join(str(parts.get(letter, letter)) for letter in form)
        answer = answering(">> " + chance.choice(frames).replace("@", notation))
        assert not any(scorer(answer, list(parts.values())) for scorer in scorers), answer
