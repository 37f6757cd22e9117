"""`shoal sft`, for callers that do not take a `Recipe` yet."""

from typing import Any

from shoal.recipes._run import Recipe, Setup, cross_entropy


class SFTDriver:
    revision: str | None = None
    locate = staticmethod(Setup.locate)

    def run(self, given: Any, watcher: Any) -> None:
        from shoal.recipes._run import launch

        launch(Recipe("sft", cross_entropy), given, watcher, revision=self.revision)
