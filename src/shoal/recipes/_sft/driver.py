"""`shoal sft`, as its driver sees it."""

from collections.abc import Callable
from pathlib import Path

from shoal._data import TokenizedRows, prepare
from shoal.recipes._run import Driver, TrainConfig, data_options


class SFTDriver(Driver[TrainConfig, TokenizedRows]):
    name = "sft"
    worker = "shoal.recipes._sft.worker:fine_tune"
    rates = (2e-5, 2e-4)

    def read(self, config: TrainConfig, path: Path, cache: Path, on_progress: Callable[[int], None]) -> TokenizedRows:
        return prepare(path, self.tokenizer, data_options(config, self.source), cache, on_progress, self.resuming)
