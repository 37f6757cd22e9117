"""`sft` on the `rows.jsonl` in a folder, up to the moment at which it would start its first worker."""

import os
import sys

from shoal.recipes import sft
from shoal.train import Callback


class Exit(Callback):
    def on_start(self, path: str) -> None:
        os._exit(0)


if __name__ == "__main__":
    model, folder = sys.argv[1:]
    sft(model=model, data=f"{folder}/rows.jsonl", out=f"{folder}/out", callbacks=[Exit()])
