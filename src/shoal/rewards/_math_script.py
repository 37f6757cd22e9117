"""The child process of `shoal.rewards.math`. It reads a request from each line, and replies with a 1 or a 0.

A request has a limit on CPU time, an answer, and perhaps a completion. Without one, it asks if the answer can be read.
"""

import functools
import json
import logging
import os
import re
import signal
import sys
from typing import Any

_DELIMITED = re.compile(r"\\boxed|\\fbox|\\[(\[]|(?<!\\)\$[^$]+(?<!\\)\$")  # \boxed{x}, \(x\), \[x\] or $x$
_COMMAND = re.compile(r"\\(?:text\w*|mathrm|mbox|operatorname|begin|end)\{[^{}]*\}|\\[A-Za-z]+")  # with any text in it
_WORD = re.compile(
    r"\b(?!(?:sqrt|sin|cos|tan|log|exp|and|abc|xyz)\b)[A-Za-z]{3,}"  # three letters or more, unless formulas have them
    r"|\b(?:is|so|it)\b|[^\x00-\u2fff]",  # a short word, or an East Asian script
    re.IGNORECASE,
)
_ANNOUNCED = re.compile(r"(?:####|\banswer(?: is:?|:))\s*(.+)", re.IGNORECASE)


def with_delimiters(text: str) -> str:
    """math-verify reads LaTeX only between delimiters. Of a bare `2x + 1` it would take a single number."""
    text = text.strip()
    if "\\boxed" not in text:
        for result in (*_ANNOUNCED.findall(text)[-1:], text):
            result = result.strip(" *").removesuffix(".").strip(" *")
            is_formula = not _WORD.search(_COMMAND.sub("", result)) or text.isalpha()
            if result and is_formula and "\n" not in result:
                return result if _DELIMITED.search(result) else f"${result.removeprefix('$')}$"
    return text


@functools.lru_cache(maxsize=256)
def parsed(text: str) -> list[Any]:
    import math_verify

    return list(math_verify.parse(with_delimiters(text), parsing_timeout=None))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    replies = os.dup(1)
    os.dup2(2, 1)  # what a library prints is no reply
    logging.disable(logging.WARNING)  # that its timeouts are off
    import math_verify

    parsed(r"\frac{x}{2}")  # it builds its parser at the first use, which must not count against a request
    for line in sys.stdin.buffer:
        seconds, answer, *completion = json.loads(line)
        # The kernel then ends this process, even inside C code. Unlike a clock, CPU time ignores a busy machine.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        reply = parsed(answer)
        if completion:
            reply = math_verify.verify(reply, parsed(completion[0]), timeout_seconds=None)
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.write(replies, b"1" if reply else b"0")


if __name__ == "__main__":
    main()
