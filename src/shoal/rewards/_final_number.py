"""Which number a completion or an answer gives as its result. docs/rewards.md has the same rules in a table."""

import re

from shoal._base import REASONING_TAGS
from shoal.rewards._find_numbers import Number, Numeral, numerals
from shoal.rewards._normalize_numbers import plain

# Where the result is.
_END_OF_REASONING = re.compile("|".join(["</thinking>", *(re.escape(tags.closing) for tags in REASONING_TAGS)]))
_ANSWER_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_SENTENCE_END = re.compile(
    r"\n|(?<=[.?!;])"
    r"(?!(?<=\d;) -?\d|(?<=\d!) [a-z])"  # but not in the list "3; 4", nor after the factorial in "3! ways"
    r"(?<!\b[ap]\.m\.)(?<!approx\.)(?<!\b(?:Mr|Ms|Dr|sq)\.)(?<!Mrs\.)\s"  # nor after an abbreviation
)
_STATEMENT = re.compile(
    r"(?<!if the )(?<!whether the )"
    r"(?:\banswer(?: to (?:\w+ ){1,3}?| )(?P<verb>is|would be|should be|must be|will be)\b"  # "the answer to this is"
    r"|\banswer[ *]*[:=]|答案[是为:])[\s:*]*",  # "Answer:", also in Chinese
    re.IGNORECASE,
)
# What may come before a stated number, as in "Final answer: about x = 3".
_LEAD_IN = re.compile(
    r"(?:[\s:*=\"']|(?:the |final )*answer\b|(?:is|about|approximately|exactly)\b|[a-z] ?=)*", re.IGNORECASE
)
_NOT_A_NUMBER = re.compile(
    r"(?:[^\d]*[\\^+/√π][^\d]*"  # a formula with no digit
    r"|\(?[A-Za-z]\)?"  # a choice, such as "(B)"
    r"|(?i:yes|no|none|undefined|impossible|infinite))\.?"
)
_HEADING = re.compile(r"[.):][ *]+\w")  # what follows the number in "#### 2. Add them"
_SECOND_THOUGHTS = re.compile(
    r"\b(?:wait|actually|correction|mistake|wrong|incorrect|instead(?! of)|no(?=,)|sorry|oops)\b", re.IGNORECASE
)
_VERIFICATION = re.compile(r"\W*(?:check|verification|to check|to verify)[:,]", re.IGNORECASE)
_PROSE = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{2,}|[\u0400-\u1fff\u3040-\ud7ff]")  # a word, in any script but Greek
_EMPHASIS = re.compile(
    r"\*\*|__"
    r"|(?<![\w)*] )(?<![\w)*])\*(?=[-\d])"  # the first star of "*3*", which is no product
    r"|(?<=\d)\*(?![\w(*]| [\w(])"  # and the second
)

# What follows the first number of a stated answer, if that number is not the whole answer.
_ARRIVES = re.compile(  # "2 boxes, which is 24"
    r"\b(?:(?:which|that|but it|so it)(?: is|'s| gives| makes| equals)|total of)(?: really| actually)? \Z"
)
_COMPOUND = re.compile(r" (?:remainder|of) | ?\(?or (?:maybe|perhaps|possibly) ")  # "3 remainder 1"
_SCALED = re.compile(r" ?(?:hundred|thousand|[mb]illion|trillion)\b| ?(?:\\(?:sqrt|pi\b|frac)|[√π^]|/ ?\d)")

# What lies between two numbers of which neither is the result: "2 hours 30 minutes", "3 cm or 4", "x = 3, y = 4".
_LARGER_UNIT = re.compile(r" ?(?:h|hrs?|hours?|minutes?|days?|years?|ft|feet|foot|lbs?|pounds?|dollars?),? (?:and )?")
_SMALLER_UNIT = re.compile(r" ?(?:mins?|minutes?|seconds?|hours?|months?|inch|inches|oz|ounces?|pence|cents?)\b")
_ALTERNATIVE = re.compile(
    r"(?: ?[A-Za-z°]+)?,? (?:or|或)(?: maybe| perhaps| possibly)? (?:[A-Za-z]\w? ?= ?)?| ?或者? ?"
)
_LISTED = re.compile(r" ?(?:[,;、]|,? and) ?(?P<variable>[A-Za-z](?:_?\d)? ?= ?)?")

# Remarks after a result. A circumstance says when, where or for how many it holds, as in "18 dollars for 9 eggs".
_CIRCUMSTANCE = re.compile(
    r"\b(?:in|for|after|over|during|within|on|at|with|from|of|among|per|every|each|all|the|his|her|their|these|those"
    r"|first|last|next|to [a-z]+|[a-z]+ing)(?: an?)? \Z",
    re.IGNORECASE,
)
_REASON = re.compile(r"(?<=[\w,%]) (?:because|since|is the (?:\w+ )?answer)\b(?!.{0,200}, )")  # "18 because 9 * 2"
_CONTRAST = re.compile(r"(?:, not|\band not|\brather than|\binstead of|\d out of) \Z")  # "18, not 16"
_IN_PARENTHESES = re.compile(r"[^\d=+*(]* \([^()]*\)[^\d=]*")  # "18 eggs (9 * 2)"
_NEW_CLAUSE = re.compile(r"[=:]|, |\b(?:so|then|which|or|is|are|was|were|be|gives?|gets?|leav\w+|total of)\b")

# What comes just before a number that is, or is not, the result.
_RESULT = re.compile(r"(?:[=:]|\b(?:is|are|was|were|be|equals?|makes?|gives?|gets?|total of)) ?\Z")
_NEGATION = re.compile(r"(?:not|n't|\bnever)(?: be| equal(?: to)?)? \Z")

# The left side of a formula: "x_1" or "f(x)", "a + b", and what makes it an inequality, a list or an equation.
_NAME = re.compile(r"[\\A-Za-z ]+(?:_\{?\w+\}?|\(\w+\))? ?")
_SUM_OF_VARIABLES = re.compile(r" ?[a-z](?: ?[-+] ?[a-z])+ ?")
_NOT_ARITHMETIC = re.compile(r"[<>!,;] ?\Z|[,;] |[A-Za-z]")
# Beside the number of a formula, these show that there is more to it than words and units.
_MORE_BEFORE = re.compile(r"[\\^+|\[,<>]|\b[b-z]\b|\bnot\b|[A-Za-z]-\Z")
_MORE_AFTER = re.compile(
    r"!| ?[,+|\]]| ?\(.*[-+]"  # a factorial, a list, a sum or a factor
    r"|.*\\(?!mu|Omega)"  # a LaTeX command, other than micro and ohm
    r"| ?[-/] ?(?!hr|kg|km|lb|yr)[a-z]{2}\b"  # "3/ab", which is not a rate
)

_MOST_NUMBERS = 50  # that are looked at in one sentence


def without_reasoning(text: str) -> str:
    """What follows the reasoning. If that has `<answer>` tags, only what is in the last of them."""
    text = _END_OF_REASONING.split(text.strip())[-1] or text
    return str([text, *_ANSWER_TAG.findall(text)][-1])


def final_number(text: str, *, strict: bool = False) -> Number | None:
    """None if the result is not one number. `strict` is for answers, which must leave no doubt."""
    text = plain(without_reasoning(text)).strip()
    for part in reversed(re.split("#{4,}", text)[1:]):
        line = _without_emphasis(_LEAD_IN.sub("", part, count=1).partition("\n")[0])
        # A Markdown heading also begins with ####, and may be numbered.
        if (found := numerals(line)) and found[0].start == 0 and not _HEADING.match(line, found[0].end):
            return _stated(_sentences(line)[0], strict)
    if boxes := _boxes(text):
        return _boxed(text, boxes, strict)
    if re.fullmatch(r"\d+!", text) or (strict and not _PROSE.search(text)):
        return _formula(_without_emphasis(text), strict)
    is_still_reasoning = any(tags.opening in text for tags in REASONING_TAGS)
    if is_still_reasoning and not _STATEMENT.search(text):
        return None
    for statement in list(_STATEMENT.finditer(text))[-1:]:  # only the last counts
        sentence, *later = _sentences(_without_emphasis(text[statement.end() :])) or [""]
        if _NOT_A_NUMBER.fullmatch(sentence) and not numerals(" ".join(later)):
            return None
        # A bare "Answer:" may also be followed by the working.
        is_working = not statement["verb"] and later and (len(sentence.split()) > 4 or "=" in sentence)
        is_numbered = not statement["verb"] and later and sentence == "1."
        if numerals(sentence) and not (is_working or is_numbered or _SECOND_THOUGHTS.search(" ".join(later))):
            return _stated(sentence, strict)
    return _concluded(text, strict)


def _boxes(text: str) -> list[tuple[int, int]]:
    """Where the contents of the last two boxes are. An empty one only repeats the instructions."""
    spans = []
    for opening in list(re.finditer(r"\\boxed\{(?! ?\})", text))[-2:]:
        depth, end = 1, opening.end()
        while end < len(text) and (depth := depth + (text[end] == "{") - (text[end] == "}")):
            end += 1
        spans.append((opening.end(), end))
    return spans


def _boxed(text: str, boxes: list[tuple[int, int]], strict: bool) -> Number | None:
    *earlier, (start, end) = boxes
    if end == len(text):  # it was cut off
        return _boxed(text, earlier, strict) if earlier else None
    if text[: start - len("\\boxed{")].endswith(("-", "/", "^")) or _SCALED.match(text, end + 1):
        return None
    number = _formula(text[start:end], strict)
    for earlier_start, earlier_end in earlier:  # side by side, two boxes are a list or a guess
        between = text[earlier_end + 1 : start].removesuffix("\\boxed{")
        if between in ("", " ") or _ALTERNATIVE.fullmatch(between) or _LISTED.fullmatch(between):
            return number if number == _formula(text[earlier_start:earlier_end], strict) else None
    return number


def _formula(text: str, strict: bool) -> Number | None:
    """A text that is all result: one number, perhaps with a unit, after a name or a sum and its equals sign."""
    *sides, result = text.strip().split("=")
    for side in sides:
        is_name = _NAME.fullmatch(side) or (not strict and _SUM_OF_VARIABLES.fullmatch(side))
        if side.strip() and not is_name and _NOT_ARITHMETIC.search(side):
            return None
    result = result if strict else re.sub(r"(?<=\d\d)([gmL])\s*\Z", r" \1", result)  # 250g is seldom algebra
    found = numerals(result := re.sub(r"\A- ", "-", result.strip()), formula=True, strict=strict)
    if len(found) != 1:
        return None
    (only,) = found
    before, after = result[: only.start], result[only.end :]
    return None if _MORE_BEFORE.search(before) or _MORE_AFTER.match(after) else only.number


def _stated(sentence: str, strict: bool) -> Number | None:
    """The number at the start of a sentence that was announced as the answer, or else the one that it arrives at."""
    sentence = _LEAD_IN.sub("", sentence, count=1)
    found = numerals(sentence, strict=strict)
    if found and found[0].start == 0 and found[0].number and not re.match(r"[^,(]*=", sentence[found[0].end :]):
        if len(found) > 1 and _ARRIVES.search(_before(sentence, found[-1])):
            return found[-1].number
        is_part = len(found) > 1 and _COMPOUND.fullmatch(sentence, found[0].end, found[1].start)
        return None if is_part or (len(found) > 1 and _neither_is_the_result(sentence, *found[:2])) else found[0].number
    return _concluded(sentence, strict)


def _concluded(text: str, strict: bool) -> Number | None:
    """The result of the last sentence that has a number."""
    sentences, found = _sentences(text), list[Numeral]()
    while sentences and not found:
        marked = sentences.pop()
        is_numbering = re.fullmatch(r"\d\.", marked) and not text.endswith(marked)  # as of "4. Check the result"
        if not (sentences and (is_numbering or _VERIFICATION.match(marked))):
            found = numerals(sentence := _without_emphasis(marked), strict=strict)
    if not found:
        return None
    if strict and re.search(r"[\\^=√π]", text.rpartition(marked)[2]):  # a formula with no digit comes after it
        return None
    parts = marked.split("**")
    emphasized = zip(parts[1:-1:2], parts[2::2], strict=True)
    bold = [one for part, after in emphasized for one in numerals(part) if ":" not in part[-1:] + after[:1]]  # no label
    if len(bold) == 1:
        found = [one for one in found if one.number == bold[0].number][-1:] or found
    found = _without_asides(sentence, found[-_MOST_NUMBERS:], " ".join(sentences[-20:]))
    *others, last = found
    before = _before(sentence, last)
    if _NEGATION.search(before) or (others and _neither_is_the_result(sentence, others[-1], last)):
        return None
    if strict and any(one.number != last.number for one in others) and not _RESULT.search(before):
        return None
    return last.number


def _without_asides(sentence: str, found: list[Numeral], earlier: str) -> list[Numeral]:
    """A sentence's numbers, without those at its end that only comment on the result."""
    if reason := _REASON.search(sentence):
        found = [one for one in found if one.end <= reason.start()] or found
    while len(found) > 1:
        outside = [one for one in found if one.start < sentence.rfind(" (", 0, found[-1].start)]
        if _CONTRAST.search(_before(sentence, found[-1])):
            found = found[:-1]
        elif outside and outside[-1].number and _IN_PARENTHESES.fullmatch(sentence, outside[-1].end):
            found = outside
        else:
            break
    # "9 * 2 = 18 dollars for 9 eggs" gives the result of its calculation, and so does "She earns 18 dollars for 9 eggs"
    # after one.
    for text, some in ((sentence, found), (earlier, numerals(earlier))):
        if results := [one for one in some if _before(text, one).rstrip().endswith("=")]:
            for index, one in enumerate(found[:-1]):
                is_result = one is results[-1] if text is sentence else one.number == results[-1].number
                if is_result and one.number and not _NEW_CLAUSE.search(sentence, one.end, found[-1].start):
                    is_aside = _CIRCUMSTANCE.search(_before(sentence, found[index + 1])) and found[-1].number
                    return found[: index + 1] if is_aside else found
            break
    return found


def _before(text: str, numeral: Numeral) -> str:
    return text[max(numeral.start - 30, 0) : numeral.start]


def _neither_is_the_result(sentence: str, first: Numeral, second: Numeral) -> bool:
    """Whether two numbers are alternatives, the ends of a range, items of a list, or parts of one measure."""
    before, between, after = sentence[: first.start], sentence[first.end : second.start], sentence[second.end :]
    if first.number and second.number and first.number.equals(second.number):
        return False
    if between == " ":
        return True
    if _LARGER_UNIT.fullmatch(between) and _SMALLER_UNIT.match(after) and between.split()[0] not in after:
        return True
    if between == " to ":
        return not re.search(r"\b(?:from|add\w*) \Z", before, re.IGNORECASE)
    if listed := _LISTED.fullmatch(between):
        # "On day 3, 7 apples are left" is no list.
        return bool(listed["variable"]) or "and" in between or not re.match(r" (?!are\b)[A-Za-z]", after)
    # "2 * 45 or 90" and "2 hours or 120 minutes" say one thing twice.
    unit, other_unit = between.split()[:-1][:1], re.findall(r"\A ?([A-Za-z]+)", after)
    is_converted = between.endswith(" or ") and other_unit and unit and unit[0].strip(",") not in ("", other_unit[0])
    return bool(_ALTERNATIVE.fullmatch(between) and first.number and not is_converted)


def _sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def _without_emphasis(text: str) -> str:
    return _EMPHASIS.sub("", text)
