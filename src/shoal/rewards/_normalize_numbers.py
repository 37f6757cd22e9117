"""Rewrites the many ways to write a number, in LaTeX, Unicode or words, into one plain way."""

import re
import unicodedata

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_CHARACTERS = {
    **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{FIGURE DASH}\N{HEAVY MINUS SIGN}", "-"),
    "\N{HORIZONTAL BAR}": "\N{EM DASH}",
    **dict.fromkeys("\N{FRACTION SLASH}\N{DIVISION SLASH}", "/"),
    **dict.fromkeys("\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}", "*"),
    **dict.fromkeys("≈→⇒", "="),
    **dict.fromkeys("`\N{ZERO WIDTH SPACE}\r", ""),
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    "\N{ARABIC DECIMAL SEPARATOR}": ".",
    "\N{ARABIC THOUSANDS SEPARATOR}": ",",
    "\N{IDEOGRAPHIC FULL STOP}": ". ",
}
_TERM = r"\{ ?(-?[\d.,]{1,99}) ?\}| ?(\d)"  # an argument of \frac: "{12}", or a single digit

# Applied in this order. A comment shows a text that its line matches.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"<<[^<>\n]{0,200}>>", ""),  # GSM8K's notes for a calculator
        (r"(?<=\d)\\[,;: ]+(?=\d{3}(?!\d))", ","),  # 1\,000
        (r"\\!|\\(?:left|right|displaystyle|checkmark|blacksquare)\b", ""),  # commands that only style
        (r"\\(?:text)?color\{\w+\}", ""),
        (r"<\|\w{1,30}\|>", "\n"),  # a special token
        (r"\\\\|\\(?:begin|end)\{(?:align|equation|gather)\w*\*?\}", "\n"),  # LaTeX's line breaks
        (r"\\[,;: ]|\\q?quad\b|[~&\t]", " "),  # LaTeX's spaces
        (r"\{([,.])\}", r"\1"),  # 1{,}000
        (r"\\([$%#])", r"\1"),  # \$5
        (r"\\(?:pounds|euro|yen|textdollar)\b|\b(?:US\$|USD|EUR|GBP|INR|Rs\.?)(?= ?\d)|[£€¥₹₩]", "$"),  # currencies
        (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree\b", "°"),  # 90^\circ
        (r"\\(?:times|cdot)(?![a-z])", "*"),
        (r"\\(?:approx|Rightarrow|rightarrow|implies|therefore)(?![a-z])|[-=]>", "="),
        (r"\\[lc]?dots\b", "..."),
        (r"\\(?:text(?:bf|it|rm|normal)?|mbox|mathrm) ?\{([^{}]{0,500})\}", r" \1 "),  # \text{cm}
        (r"\\(?:math(?:bf|it)|boldsymbol|bm|underline) ?\{((?:[^{}]|\{[^{}]{0,99}\}){0,200})\}", r"\1"),  # \mathbf{5}
        (r"\\(?:fbox|boxed) ?\{", r"\\boxed{"),
        (r"\\boxed (-?[\d.]*\d)", r"\\boxed{\1}"),  # \boxed 5
        (r"(?<=\d) ?\*\* ?(?=-?\d)", "^"),  # 2 ** 3
        (r"\^ ?[{(] ?([-+]?\d+) ?[})]", r"^\1"),  # 2^{3}
        (r"\{ ?(-?\d+) ?\\over ?(\d+) ?\}", r"\\frac{\1}{\2}"),  # {1 \over 2}
        (r"\\[()\[\]]|</?(?:b|i|p|em|strong|br)>", " "),  # \( and <b>
        (r"(?<=\d)\$(?= ?\$?\d)", " "),  # $3$$4$
        (r"\$ ?(\d[\d.,]{0,30}) ?([kKMB])\b(?!\$)", r"\1 [\2]"),  # $5k: after a currency, the letter is a scale
        (r" \[[kK]\]", " thousand"),
        (r" \[M\]", " million"),
        (r" \[B\]", " billion"),
        (r"(?<=-)\$ |\$", ""),  # every other dollar sign
        (r"(?<=\d) ?\N{EM DASH} ?(?=\d)|(?<![\w)])\N{EM DASH}(?=\d)", "-"),  # a range, or a sign
        (r" {2,}", " "),
        (r"(?:(?<=\bis )|\A(?=- [\d.,/]+\s*\Z))- (?=\d)", "-"),  # "is - 3"; elsewhere it may be a bullet
    ]
]
# Its first group is set if a whole number comes before the fraction.
_FRACTION = re.compile(rf"(?:(?<=\d)()|)\\[dtc]?frac ?(?:{_TERM}) ?(?:{_TERM})")

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_COUNTS = {
    **{word: value for value, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())},
    **{word: 10 * value for value, word in enumerate(_TENS.split(), 2)},
}
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_PARTS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "seventh": 7, "eighth": 8}
_PARTS |= {"ninth": 9, "tenth": 10, "hundredth": 100, "thousandth": 1000}
_DIGIT, _SCALE = "|".join(_SMALL.split()[:10]), "|".join(SCALES)
_BELOW_100 = rf"(?:(?:{_TENS.replace(' ', '|')})[- ](?:{_DIGIT})|{'|'.join(_COUNTS)})\b"
_IN_WORDS = re.compile(
    rf"\b(?:{_BELOW_100}|a(?= (?:{_SCALE})\b))"  # "forty-two", or the "a" of "a hundred"
    rf"(?: (?:{_SCALE})\b(?:,?(?: and)? {_BELOW_100})?){{0,9}}"  # "thousand and six"
    rf"(?P<decimals> point(?: (?:{_DIGIT})\b){{1,20}})?",
    re.IGNORECASE,
)
# "Two thirds" and "one third" are fractions. "Two third graders" are two, and "3 quarters" may be coins.
_PART = re.compile(
    rf"\b(?:(?:1|(?<=\d and )a)[- ](?P<one>{'|'.join(_PARTS)})"
    rf"|(?P<count>\d+)(?:-| (?!quarters))(?P<many>{'|'.join(_PARTS)})s)\b"
)
_STATED = re.compile(r"(?:\b(?:is|are|equals|makes?|gives)|[:={])[ *]*(?:negative |minus )?\Z", re.IGNORECASE)
_SENTENCE_ENDS = re.compile(r"[ *]*(?:[.!}\n]|\Z)")


def plain(text: str) -> str:
    """`\\$1{,}000` becomes `1,000`, `-\\dfrac34` becomes `-3/4`, and `It is forty-two.` becomes `It is 42.`"""
    text = re.sub("[⁰¹²³⁴-⁹⁻⁺]+", lambda found: "^" + found[0].translate(_SUPERSCRIPTS), text)
    text = re.sub("(?<![₀-₉])(?=[₀-₉])", "_", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])|(?<=\N{FULLWIDTH COMMA})(?!\d{3}\b)", " ", text)
    text = unicodedata.normalize("NFKC", text.replace("º", "°")).translate(str.maketrans(_CHARACTERS))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _FRACTION.sub(_with_a_slash, text)
    return _PART.sub(lambda part: f"{part['count'] or 1}/{_PARTS[part['one'] or part['many']]}", _with_digits(text))


def _with_a_slash(found: re.Match[str]) -> str:
    over, under = found[2] or found[3], found[4] or found[5]
    sign = "-" * ((over.count("-") + under.count("-")) % 2)
    # After a whole number, it is a mixed number.
    return f"{' ' * (found[1] is not None)}{sign}{over.lstrip('-')}/{under.lstrip('-')}"


def _with_digits(text: str) -> str:
    """Prose is full of words like "one". They count where a result is stated, or if the text has no digit at all."""
    has_digits = re.search(r"\d", text) is not None

    def convert(found: re.Match[str]) -> str:
        before, after = text[max(found.start() - 30, 0) : found.start()], text[found.end() : found.end() + 30]
        is_stated = _STATED.search(before) is not None
        if has_digits:
            counts = is_stated and (_SENTENCE_ENDS.match(after) or "answer" in before.lower())
        elif found[0].lower() == "one":
            is_pronoun = re.search(r"\b(?:no|the|this|that|which|each|any|every) \Z|-\Z", before, re.IGNORECASE)
            counts = not is_pronoun and not re.match(r" (?:of|can|could|may|might|must|should|would)\b|-to-", after)
        else:
            counts = True
        return _value_of_words(found) if counts else found[0]

    return _IN_WORDS.sub(convert, text)


def _value_of_words(found: re.Match[str]) -> str:
    whole, _, decimals = found[0].lower().partition(" point ")
    total = group = 0
    for word in re.findall("[a-z]+", whole):
        if word == "hundred":
            group *= 100
        elif word in SCALES:
            total, group = total + group * SCALES[word], 0
        elif word != "and":
            group += _COUNTS.get(word, 1)  # "a hundred"
    return f"{total + group}{'.' * bool(decimals)}{''.join(str(_COUNTS[word]) for word in decimals.split())}"
