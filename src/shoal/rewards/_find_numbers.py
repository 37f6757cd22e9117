"""Finds the numbers in a plain text, and tells those that stand alone from those that are part of something larger."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from shoal.rewards._normalize_numbers import SCALES

_SCALES = SCALES | {"k": 10**3, "bn": 10**9, "lakh": 10**5, "crore": 10**7}
_SCALES |= {"百": 10**2, "千": 10**3, "万": 10**4, "亿": 10**8}
_DECIMAL = r"""(?:
    [1-9]\d{0,2} (?:\ \d{3})+ ,\d\d?(?!\d)                       # 1 234,5
  | [1-9]\d{0,2} (?:
        (?:,\d{3})+ | (?:,\d\d)+,\d{3}                           # 1,234 and 1,23,456
      | (?:\ \d{3})+(?!/) | (?:['_]\d{3})+                       # 1 234 and 1'234
    ) (?!\d) (?:\.\d+)?
  | [1-9]\d{0,2} (?:(?:\.\d{3})+,\d+ | (?:\.\d{3}){2,}(?!\d))    # 1.234,5 and 1.234.567
  | (?<!\d,) \d+,\d+ (?![,.]?\d)                                 # 3,5
  | \d+ (?:\.\d+)?
  | (?<![A-Za-z\d.)]) \.\d+
)"""
_NUMBER = re.compile(
    rf"""(?:(?P<whole>\d+)\ (?:and\ )?(?=\d+/\d))?                       # the 1 of 1 1/2
    (?P<digits>{_DECIMAL})
    (?:\.?\\(?:overline|bar)\{{(?P<repeated>\d+)\}})?                    # digits that repeat for ever
    (?: (?:[eE]|\ ?[*xX]\ ?10\^) (?P<exponent>[-+]?\d{{1,3}}) (?!\d)     # 1e3 and 1 * 10^3
      | \^ (?P<power>-?\d{{1,3}}) (?!\.?\d)                              # 2^10
    )?
    (?:\ ?/\ ?(?P<under>-?{_DECIMAL}) | :00(?=\ ?[apAP]\.?[mM]\b))?      # 3/4, or 3:00 pm
    (?P<scales>(?:\ (?i:{"|".join(SCALES)}|lakh|crore)s?\b | (?:k|\ ?bn)\b | \ ?[百千万亿](?![克米瓦升分卡]))*)
    (?P<percent>\ ?(?:%|per\ ?cent\b))?""",
    re.VERBOSE,
)
_CONTEXT = 60  # characters on either side of a number
_MOST_DIGITS = 2000

_FUNCTIONS = r"(?:sqrt|root\ of|log|ln|exp|(?:arc)?(?:sin|cos|tan)|cot|abs|mod|pi)"
_VARIABLE = r"(?<![A-Za-z'])[A-Za-z](?![A-Za-z])"
_TERM = rf"(?:[\d)}}\]!%°\u0370-\u03ff]|{_VARIABLE})"  # what a term of a formula may end with
_SHORT_UNITS = "mm cm dm km nm mi ft in yd mg kg lb oz ml dl cl cc qt pt ms hr yr kb mb gb tb hz kw kj pa am pm"
_SHORT_UNITS += " st nd rd th sq"
_UNIT_LETTERS = "mgshlLANVWJKCF"

# These match the end of the text before a number.
_IN_A_NAME = re.compile(r"(?:(?<!\dx)(?<=[A-Za-z])|[A-Za-z]_\{?|[A-Za-z]{3}-|[A-Z]{2}-)\Z")  # CO2, x_1, COVID-19
_UNIT_POWER = re.compile(
    r"(?:[\d/] ?[ms]|m[ *]s"  # 5 m^2 and m/s^2
    r"|(?<![A-Za-z])(?:[cdkm]m|in|ft|yd|mi|sec|inch(?:es)?|feet|\w*met(?:er|re)s?|units?)) ?\^-?\Z"  # cm^2
)
_FUNCTION = re.compile(rf"(?:\\[A-Za-z]+|\b{_FUNCTIONS})[-_{{]*\Z")
_SIGN = re.compile(
    rf"""(?:
        (?<![\d)}}\]%A-Za-z]) (?<!{_TERM}\ ) -\(?    # after a term, it is a subtraction or a range
      | [=({{] \ ?-\                                 # with a space, it is otherwise a bullet or a dash
      | (?<!{_TERM}\ ) \b(?i:negative|minus)\ | 负
    )\Z""",
    re.VERBOSE,
)
_OPERATOR = re.compile(
    rf"""(?:
        (?: [\^/÷±∓√∛<≤≥≠] | [<>!]= | \|(?!\ )
          | {_TERM}\ ?[-+*>] | [A-Za-z]\ [+*] | \d\ ?[A-Za-z]+\ - | \d\ ?x    # unlike a bullet or a quote, after a term
          | \S\{{ | \\[A-Za-z]+(?:\[\d\])? | \b{_FUNCTIONS}(?:_\S+)?          # a command's or a function's argument
          | \d\ (?:plus|minus|times|over|(?:divided|multiplied)\ by)
          | \b(?:less|more|fewer|greater|larger|smaller)\ than | (?:\bhalf|%|\bpower)\ of | \btwice
        ) [ (]*
      | \d[.,:]                                                               # a version, a list or a time
      | {_TERM}\( | [-+][-+]
    )\Z""",
    re.VERBOSE,
)
# These match the start of the text after it.
_CONTINUED = re.compile(
    rf"""[.,:]?\d                                                             # 1.2.3 and 3:30
  | \([\dA-Za-z][^ ]*[-+)](?<!s\))                                            # 2(x+1)
  | !\ ?[=*/] | !\ [a-z] | _\{{?\d | -[A-Za-z]\b                              # 3! ways, 101_2 and 2-x
  | \)*\ ?(?:
        [\^÷±√∛<>≤≥≠‰] | [-+*/]?\ ?{_FUNCTIONS}\b                             # a symbol or a function
      | [\u0370-\u03a8\u03b1-\u03bb\u03bd-\u03ff] | \\(?!boxed|mu\b|Omega)[A-Za-z]    # Greek or LaTeX, but no unit
      | [-+*/]\ ?(?:[\d(\\\u0370-\u03ff√] | (?![hsmgL]\b){_VARIABLE}(?!\ [a-z]{{2}})) # 2 + x, but not 2/h
      | [+*]\ [A-Za-z]
      | (?:squared|cubed|factorial|to\ the\ power)\b | (?:plus|minus|times|x|(?:divided|multiplied)\ by)\ \d
      | or\ (?:more|less|fewer)\b
    )""",
    re.VERBOSE,
)
_LETTERS = re.compile(r"( ?)([A-Za-z]+)(?![A-Za-z]|\.[mM]\b|-[a-z]{3})")  # but not those of p.m. or x-axis


@dataclass(frozen=True)
class Number:
    value: Fraction
    is_percentage: bool = False

    def equals(self, answer: "Number") -> bool:
        """50% is both 50 and 0.5, since answers give percentages in both ways."""
        ours, theirs = (one.value / (100 if one.is_percentage else 1) for one in (self, answer))
        # An answer that was stored as a float, such as a third, is only as exact as one.
        is_close = answer.value.denominator > 10**13 and abs(ours - theirs) <= abs(theirs) / 10**15
        return self.value == answer.value or ours == theirs or is_close


@dataclass(frozen=True)
class Numeral:
    """A number where a text has it, with its sign."""

    start: int
    end: int
    number: Number | None  # None if it is a part of something else, as the 2 in `2x` or in `1 + 2`.


def numerals(text: str, *, formula: bool = False, strict: bool = False) -> list[Numeral]:
    """Digits in names and units, as in `CO2` and `cm^2`, are passed over.

    Args:
        formula: The text is no prose, so `2m` is algebra and not two metres.
        strict: As `formula`. Also, `3,5` may be a list, `(1,234)` a pair and `2k` algebra, so none has a number.
    """
    found = []
    for match in _NUMBER.finditer(text):
        start, end = match.span()
        before, after = text[max(start - _CONTEXT, 0) : start], text[end : end + _CONTEXT]
        if _UNIT_POWER.search(before) or (_IN_A_NAME.search(before) and not _FUNCTION.search(before)):
            continue
        if sign := _SIGN.search(before):
            length = 2 if sign[0].endswith("- ") else len(sign[0])
            before, start = before[:-length], start - length
        is_part = _OPERATOR.search(before) or _CONTINUED.match(after) or _is_coefficient(after, formula or strict)
        is_pair = "," in match[0] and before.endswith(("(", "["))
        is_doubtful = strict and (is_pair or re.search(r"\dk\Z|\A\d+,(?!\d{3}\b|\d\d,)", match[0]))
        value = None if is_part or is_doubtful or (sign and before.endswith("-")) else _value(match)
        number = None if value is None else Number(-value if sign else value, bool(match["percent"]))
        found.append(Numeral(start, end, number))
    return found


def _is_coefficient(after: str, formula: bool) -> bool:
    """Whether the letters that follow a number are variables, and neither a unit nor a word."""
    if (found := _LETTERS.match(after)) is None:
        return False
    spaced, letters = found.groups()
    if len(letters) > 1:
        is_word = len(letters) > 2 and (re.search("[aeiou]", letters) or letters in ("lbs", "mph", "hrs", "kWh", "kph"))
        is_unit = letters.lower() in _SHORT_UNITS.split() or (is_word and letters != "abc")
        return not is_unit and (not spaced or letters in ("xy", "xyz", "ab", "abc"))
    if not spaced:
        return formula or letters not in _UNIT_LETTERS
    goes_on = re.match(r" [A-Za-z]{2}|'", after[found.end() :])  # "5 a day"
    return letters not in _UNIT_LETTERS + "M" and not (goes_on and letters in "aI")


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _MOST_DIGITS:
        return None
    value = _decimal(match["digits"])
    if repeated := match["repeated"]:
        value += Fraction(int(repeated), 10 ** len(repeated) - 1) / 10 ** len(match["digits"].partition(".")[2])
    try:
        value = value ** int(match["power"] or 1) * Fraction(10) ** int(match["exponent"] or 0)
        value /= _decimal(match["under"] or "1")
    except ZeroDivisionError:
        return None
    if match["whole"] and not 0 < value < 1:
        return None
    scales = re.findall("[a-z]+|[^ ]", match["scales"].lower())
    return (int(match["whole"] or 0) + value) * math.prod(_SCALES[scale.removesuffix("s")] for scale in scales)


def _decimal(digits: str) -> Fraction:
    """A comma separates thousands wherever it can. Elsewhere it is a decimal comma, as in `3,5` and `1.234,50`."""
    digits = re.sub("[ '_]", "", digits)
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d\d|,\d{3})*,\d{3}(\.\d+)?", digits):
        return Fraction(digits.replace(",", ""))
    if "," in digits or digits.count(".") > 1:
        return Fraction(digits.replace(".", "").replace(",", "."))
    return Fraction(digits)
