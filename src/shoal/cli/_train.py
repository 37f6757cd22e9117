"""`shoal sft`, `shoal dpo`, `shoal grpo` and `shoal distill`."""

from typing import Any

from shoal._base import Screen
from shoal.recipes import Recipe, run_on_screen


def run(recipe: Recipe, **flags: Any) -> None:
    with Screen() as screen:
        run_on_screen(recipe, screen, **flags)
