"""Many trials that do nothing but report."""

import json
import sys
import time
from pathlib import Path

from shoal import tune


class Clock(tune.Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_end(self, result: object) -> None:
        self.ends.append(time.monotonic())


if __name__ == "__main__":
    search, count, clock = sys.argv[1], int(sys.argv[2]), Clock()
    options = {"random": {}, "asha": {"scheduler": "asha"}, "tpe": {"search_alg": "tpe"}}[search]
    grid = tune.Tuner(
        lambda config: tune.report({"loss": config["x"] ** 2 + config["lr"]}),
        param_space={"x": tune.uniform(-1, 1), "lr": tune.loguniform(1e-5, 1)},
        tune_config=tune.TuneConfig("loss", "min", count, **options),
        run_config=tune.RunConfig(callbacks=[clock]),
    ).fit()
    ended = time.monotonic()
    assert len(grid) == count and not grid.errors
    Path("figures.json").write_text(json.dumps({"ended": ended, "ms": 1000 * (ended - clock.ends[0]) / (count - 1)}))
