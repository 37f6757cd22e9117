"""A swarm of local peers with a small model. Each writes the time and the bytes of its rounds to `NUMBER.json`."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import time
from itertools import pairwise
from multiprocessing.synchronize import Barrier
from pathlib import Path
from statistics import median
from string import ascii_lowercase
from typing import Any
from unittest import mock

import psutil

SKIPPED, MEASURED = 3, 8
LAST = SKIPPED + MEASURED
ADDRESS = Path("0/swarm/address")


def _write_figures(number: int, times: list[float], bytes_per_round: float) -> None:
    """`times` are those at which each round ended."""
    seconds = median(later - earlier for earlier, later in pairwise(times))
    Path(f"{number}.json").write_text(json.dumps({"seconds": seconds, "megabytes": bytes_per_round / 1e6}))


def _daemon_bytes() -> int:
    (daemon,) = (one.pid for one in psutil.Process().children(recursive=True) if one.name() == "p2pd")
    lines = subprocess.check_output(["ss", "--tcp", "--info", "--processes", "--numeric", "--oneline"], text=True)
    own = "\n".join(line for line in lines.splitlines() if f"pid={daemon}," in line)
    return sum(map(int, re.findall(r"bytes_(?:acked|received):(\d+)", own)))


def _founders_address() -> str:
    while not ADDRESS.exists():
        time.sleep(0.1)
    return ADDRESS.read_text().strip()


def lightning_peer(number: int, count: int, together: Barrier) -> None:
    import lightning.pytorch as pl
    import torch

    from shoal.swarm import HivemindStrategy

    class Model(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layer = torch.nn.Linear(1024, 1024)

        def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
            if (epoch := self.trainer.optimizers[0].local_epoch) not in times:
                times[epoch] = time.monotonic()
                if epoch in (SKIPPED, LAST):
                    traffic[epoch] = _daemon_bytes()
            self.trainer.should_stop = epoch > LAST
            time.sleep(0.1)
            return self.layer(batch).square().mean()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=0.01)

    times, traffic, peers = dict[int, float](), dict[int, int](), _founders_address() if number else []
    strategy = HivemindStrategy(8 * count, host_maddrs="/ip4/127.0.0.1/tcp/0", initial_peers=peers)
    if not number:
        ADDRESS.parent.mkdir(parents=True)
        Path("partial").write_text(str(strategy.dht.get_visible_maddrs()[0]))
        Path("partial").rename(ADDRESS)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(strategy=strategy, accelerator="cpu", max_epochs=-1, **quiet)
    together.wait()
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(1000, 1024)))
    if not times.keys() >= set(measured := range(SKIPPED, LAST + 1)):
        sys.exit(f"Peer {number} missed a round.")
    _write_figures(number, [times[epoch] for epoch in measured], (traffic[LAST] - traffic[SKIPPED]) / MEASURED)


def sft_peer(number: int, count: int, together: Barrier) -> None:
    from shoal.cli import main as shoal
    from shoal.recipes._progress import Display
    from shoal.recipes._run.swarm import Member

    def on_report(display: Display, row: dict[str, Any], checkpoint: object) -> None:
        times.append(time.monotonic())

    def finish(member: Member, wait: Any = Member.wait_for_other_peers) -> None:
        """No peer leaves until all have counted, since a connection's counters end with it."""
        wait(member)
        _write_figures(number, times[SKIPPED - 1 :], _daemon_bytes() / LAST)
        together.wait()

    if not number:
        _write_model_and_data()
    together.wait()
    times, swarm = list[float](), _founders_address() if number else "new"
    settings = ["--model=model", "--data=rows.jsonl", f"--steps={LAST}", "--batch-size=2", f"--out={number}"]
    settings += [f"--swarm={swarm}", "--swarm-steps=1", f"--swarm-min-peers={count}", "--swarm-listen=127.0.0.1"]
    with mock.patch.object(Display, "on_report", on_report), mock.patch.object(Member, "wait_for_other_peers", finish):
        sys.exit(shoal(["sft", *settings]))


def _write_model_and_data() -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    vocabulary = {word: index for index, word in enumerate(["<end>", *ascii_lowercase])}
    words = Tokenizer(models.WordLevel(vocabulary, "<end>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained("model")
    sizes = {"vocab_size": len(vocabulary), "n_positions": 128, "n_embd": 256, "n_layer": 1, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained("model")
    rows = ({"text": " ".join(ascii_lowercase[start:])} for start in range(20))
    Path("rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def main(kind: str, count: int) -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "SHOAL_SWARM_SECRET": "the secret of the benchmark"}
    peer, together = {"lightning": lightning_peer, "sft": sft_peer}[kind], multiprocessing.Barrier(count)
    peers = [multiprocessing.Process(target=peer, args=(number, count, together)) for number in range(count)]
    for process in peers:
        process.start()
    while (statuses := {process.exitcode for process in peers}) != {0}:
        if statuses - {0, None}:
            print("A peer failed.", file=sys.stderr, flush=True)
            os._exit(1)  # or Python would wait for the others
        time.sleep(0.2)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
