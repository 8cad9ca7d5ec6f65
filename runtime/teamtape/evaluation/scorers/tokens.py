"""Prose, Markdown and LaTeX as tokens. Each kind is one character, so a pattern can match a run of tokens.

n  a numeral            b  a number that has no one value     m  a scale, such as "million"
F  a fraction           R  a root                             P  pi
x  a variable           ?  any other operator or function     w  a word
.  what ends a number   + - * / ^, brackets and a space stand for themselves
"""

import functools
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple


class Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int


SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "k": 10**3, "lakh": 10**5, "million": 10**6}
SCALES |= {"crore": 10**7, "billion": 10**9, "bn": 10**9, "trillion": 10**12}
SCALES |= {"百": 100, "千": 10**3, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
DASHES = dict.fromkeys(map(ord, "‐‑‒–—―⁃−﹘﹣－➖"), "-")
SUPERSCRIPTS, FRACTIONS = "⁺⁻⁰¹²³⁴-⁹", "¼-¾⅐-⅞"
# One character for one, so that positions hold. A true minus sign is kept, since it is never punctuation.
_LOOK_ALIKES = DASHES | str.maketrans("−．／＋＄％⁄∕٫٬’\xa0\t", "−./+$%//.,'  ")
_LETTER = "[A-Za-zÀ-ÖØ-öø-ɏЀ-ԯ]"
_THIN_SPACE = r"(?:\\{1,2}[,;:!]|\\ |[\u2009\u202f])"
_AMOUNT = r"\$?\d[\d.,]{0,20}%?"


@functools.cache
def _rules(decimal_comma: bool) -> tuple[list[str], re.Pattern[str]]:
    point, group = (r"(?:,|\{,\})", r"\.") if decimal_comma else (r"\.", r"(?:,(?:\\{1,2}[!,] ?)?|\{,\})")
    whole = rf"(?!0)\d{{1,3}}(?P<gap>{group}|{_THIN_SPACE}|['_]| (?!\d+/\d))\d{{3}}(?:(?P=gap)\d{{3}})*(?!\d)|\d+"
    # The first that matches counts. A kind of "" is left out. A backslash is doubled in a structure's JSON.
    rules = [
        ("b", rf"(?i:between) {_AMOUNT} and {_AMOUNT}|\$\d[\d.]{{0,20}}m\b|∞|\\infty"),
        ("n", rf"(?:(?:{whole})(?:{point}\d+)?|(?<![\w.,)]){point}\d+)(?:[eE][-−+]?\d+)?"),
        ("?", rf"(?<=\d)(?:[.,:'~〜]|\{{,\}}|{_THIN_SPACE}| : | ~ )(?=\d)|(?<=\d)\.(?=\(\d|\\(?:overline|bar|dot))"),
        ("?", r"(?<=\d)(?:[₀-₉\u0300-\u036f‰]|!(?=[!}$]))|(?<=[^\W_])_(?=[\d{])|[±∓≤≥≠⌊⌋⌈⌉]|(?<= )[<>]=?(?= ?-?\d)"),
        ("?", rf"(?:(?<=[\d%] )|(?<=illion ))(?:to|plus|times|over|point|divided by|to the power of)(?= -?{_AMOUNT})"),
        ("?", r"(?<=\d )(?:and (?:a|one|two|three)[ -](?:half|third|quarter)|and(?= \d+/\d)|squared|cubed|factorial)"),
        ("?", r"(?:square|cube) root of|(?:log|ln|exp|sin|cos|tan)(?= ?[\d(_])|(?<=\d )(?:thirds|fifths|tenths)"),
        # "2 hours 30 minutes" is one amount.
        ("?", r"(?:h|hours?|min|minutes?|feet|foot|ft|pounds?|lbs?|dollars?|years?),? (?:and )?(?=\d+ ?(?:min|sec|"
              r"inch|in\b|ounce|oz|cent|month))"),
        ("box", r"\\{1,2}(?:boxed|fbox) ?\{"),
        ("style", r"\\{1,2}(?:text(?:bf|it|rm|normal)?|math(?:bf|it|rm)|mbox|boldsymbol|underline) ?\{"),
        (".", r"\^ ?(?:\\circ|\{\\circ\})|[-=]>|\\(?:begin|end)\{\w+\*?\}|\\[nrt](?![a-z])|(?m:^) *[*+] "),
        (".", r"\\(?:approx|sim|to|[Rr]ightarrow|implies|therefore|q?quad|degree|mu|Omega|boxed|l?dots)(?![a-z])"),
        (" ", rf"(?: |{_THIN_SPACE})+"),
        ("^", r"\^|(?<=[\d)])\*\*(?=[-(]?\d)|(?<=[\d)] )\*\*(?= )"),
        ("*", r"[×·⋅∗]|\\{1,2}(?:times|cdot)(?![a-z])|(?<= )\*(?= )|(?<=[\w)])\*(?=[-\w($\\])|(?<=[\d ])x(?= ?\$?\d)"),
        ("", r"\\?[$%]|[*€£¥₹]|(?:Rs|USD|EUR|GBP)(?![A-Za-z])|\\(?:left|right)(?=[()])|\\displaystyle"),
        # A dash with a space after it is a minus only where it cannot be punctuation.
        ("-", r"(?:−|(?<=[={($])-|(?<== )-|(?<=\bis )-) *|-|(?i:minus|negative) (?=\$?\.?\d)"),
        ("/", r"[/÷]|\\div(?![a-z])"),
        ("short", rf"[{SUPERSCRIPTS}]+|[{FRACTIONS}∛∜]|\\[dt]?frac ?(?:\d|\{{\d+\}}) ?\d|\\[dt]?frac ?\d"),
        ("F", r"\\{1,2}[cdt]?frac"),
        ("R", r"\\{0,2}sqrt|√"),
        ("P", rf"\\{{0,2}}pi(?!{_LETTER})|π"),
        ("m", rf"(?i:{'|'.join(name for name in SCALES if name[1:])})s?(?!{_LETTER})"),
        ("m", r"(?<=\d)k\b|[百千万萬亿億](?![克米瓦])"),
        ("?", r"\\[A-Za-z]+"),
        # The letters that are missing are more often units: 5 g, 5 h, 5 m.
        ("x", rf"(?<=\d)(?:[abxyz]{{2,3}}|[KMBTXY])(?!{_LETTER})|(?!a [a-z])[a-fijknq-rt-zα-κξρ-ω](?!{_LETTER})"),
        ("w", rf"(?:[ckm]?m|ft)[23]\b|{_LETTER}+"),
        ("itself", r"[+(){}\[\]]"),
        (".", r"\\[()\[\]{}]|(?s:.)"),
    ]  # fmt: skip
    pattern = "|".join(f"(?P<_{index}>{rule})" for index, (_, rule) in enumerate(rules))
    return [kind for kind, _ in rules], re.compile(pattern)


def tokenize(text: str, decimal_comma: bool = False) -> tuple[list[Token], range | None]:
    r"""The tokens, and the positions inside the last `\boxed{}`."""
    tokens: list[Token] = []
    box = None
    opened: list[tuple[str, int, bool]] = []  # What opened each brace, where, and whether it is within an argument.
    previous = "."
    for token in _scan(text.translate(_LOOK_ALIKES), decimal_comma):
        in_argument = bool(opened) and opened[-1][2]
        if token.kind in ("box", "style", "{"):
            opened.append((token.kind, token.end, in_argument or (token.kind == "{" and previous in "FR^?}")))
            if token.kind == "box":
                box = range(token.end, len(text))
            if token.kind != "{":
                continue
        elif token.kind == "}" and opened:
            opener, start, _ = opened.pop()
            if box is not None and start == box.start:
                box = range(start, token.start)
            if opener != "{":
                continue
        elif token.text == "\n" and in_argument:
            opened.clear()
        elif token.kind in "w." and in_argument:  # Nothing ends a number inside its own braces.
            token = token._replace(kind="?")
        if token.kind != " " or previous != " ":
            tokens.append(token)
        previous = token.kind
    return tokens, box


def _scan(text: str, decimal_comma: bool) -> Iterator[Token]:
    kinds, pattern = _rules(decimal_comma)
    for match in pattern.finditer(text):
        kind = kinds[int(str(match.lastgroup)[1:])]
        if kind == "short":
            yield from (Token(each.kind, each.text, *match.span()) for each in _scan(_in_full(match[0]), False))
        elif kind:
            yield Token(match[0] if kind == "itself" else kind, match[0], *match.span())


def _in_full(short: str) -> str:
    r"""½, ², ∛ or \frac12, as LaTeX with all its braces."""
    if short in "∛∜":
        return rf"\sqrt[{3 + '∛∜'.index(short)}]"
    plain = unicodedata.normalize("NFKC", short)
    if "frac" in short or "⁄" in plain:
        parts = re.findall(r"(?<=\{)\d+|\d" if "frac" in short else r"\d+", plain)
        return r"\frac" + "".join(f"{{{part}}}" for part in parts)
    return f"^{{{plain}}}"
