"""`shoal eval`."""

from typing import Any

import msgspec

from shoal._base import Screen
from shoal.recipes import evaluate_on_screen


def run(as_json: bool, **flags: Any) -> None:
    with Screen(quiet=as_json) as screen:
        figures = evaluate_on_screen(screen, **flags)
        for name, value in figures.items():
            screen.say(f"{name}: {value:.4f}" if isinstance(value, float) else f"{name}: {value}")
    if as_json:
        print(msgspec.json.encode(figures).decode())  # which writes NaN as null
