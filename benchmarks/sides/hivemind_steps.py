"""One of two peers that average their gradients at every step, with `hivemind.Optimizer`."""

import json
import sys
import time
from functools import partial
from pathlib import Path

import hivemind
import torch
from hivemind.compression import Float16Compression
from hivemind.optim.grad_averager import GradientAverager
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.sides.slow_link import crossed
from benchmarks.swarm import HOSTS, LR, MODEL, ROWS

STEPS = 6


def main(data: str, number: str, *peers: str) -> None:
    quiet = {"nat_port_map": False, "auto_nat": False, "use_relay": False}
    dht = hivemind.DHT(peers, host_maddrs=[f"/ip4/{HOSTS[int(number)]}/tcp/0"], start=True, **quiet)
    if not peers:
        Path("partial").write_text(str(dht.get_visible_maddrs()[0]))
        Path("partial").rename("address")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL).train(), AutoTokenizer.from_pretrained(MODEL)
    optimizer = hivemind.Optimizer(
        dht=dht,
        run_id="benchmark",
        optimizer=torch.optim.AdamW(model.parameters(), LR, fused=True),
        batch_size_per_step=ROWS,
        target_batch_size=ROWS,  # so that a peer waits for the other, and takes no second step
        grad_compression=Float16Compression(),
        grad_averager_factory=partial(GradientAverager, target_group_size=2),  # a full group does not wait for more
        average_state_every=1000,
        averaging_timeout=120,
        tracker_opts={"default_refresh_period": 0.5},
    )
    optimizer.tracker.report_local_progress(0, 1)
    while optimizer.tracker.global_progress.num_peers < 2:
        time.sleep(0.1)

    rows = map(json.loads, Path(data).read_text().splitlines()[int(number) :: 2])
    with Path(f"{number}.jsonl").open("w") as journal:
        for _ in range(STEPS):
            started, before, tokens = time.monotonic(), crossed(), 0
            for _, row in zip(range(ROWS), rows, strict=False):
                ids = tokenizer(f"{row['question']}\n{row['answer']}", return_tensors="pt").input_ids
                (model(ids, labels=ids).loss / ROWS).backward()
                tokens += ids.numel()
            computed = time.monotonic()
            optimizer.step()
            optimizer.zero_grad()
            record = {"seconds": computed - started, "swarm_seconds": time.monotonic() - computed, "tokens": tokens}
            print(json.dumps(record | {"bytes": (moved := crossed() - before)}), file=journal)
            if not 0.9 < moved / (2 * 2 * model.num_parameters()) < 1.2:
                sys.exit(f"A step moved {moved:,} bytes, which is not one average of the gradients.")
    time.sleep(5)  # for the last of the other's step
    optimizer.shutdown()
    dht.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
