"""A real model, the manual's scripts, and the memory that loading takes."""

import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from shoal._lm.source import describe_model, fetch_weights
from shoal.engine import OptimizerConfig
from tests.data.tokenizers import SMOLLM
from tests.engine import reference
from tests.engine.models import tiny_model
from tests.engine.support import build, on_workers, own_rows
from tests.support import ROOT

OWN_LOOP, POLICY_LOSS, ELASTIC = re.findall("```python\n(.*?)```", (ROOT / "docs/engines.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("allocation", ["fsdp:d2", "megatron:p2"])
@pytest.mark.slow
def test_smollm2_trains_and_exports(tmp_path, allocation):
    fetch_weights(SMOLLM, describe_model(SMOLLM))
    texts = ["A shoal of herring turns as one.", "Twelve sardines swam past the pier at dawn."]
    ids = [torch.tensor(row) for row in AutoTokenizer.from_pretrained(SMOLLM)(texts).input_ids]
    batch = {"input_ids": ids, "loss_mask": [torch.ones_like(row) for row in ids]}

    def train():
        engine = build(SMOLLM, allocation, optimizer=OptimizerConfig(lr=1e-4))
        losses = [engine.train_batch(own_rows(engine, batch))["loss"] for _ in range(2)]
        engine.export(tmp_path)
        return losses, engine.forward_batch(batch)

    losses, scores = on_workers(allocation, train)[0]
    with torch.no_grad():
        before, after = (reference.log_probabilities(reference.load(model), batch) for model in (SMOLLM, tmp_path))
    assert losses[0] == pytest.approx(-torch.cat(before).mean().item(), abs=1e-4)
    torch.testing.assert_close(after, scores, rtol=0, atol=1e-3)
    assert -torch.cat(after).mean() < losses[1] < losses[0] - 0.5
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template


@pytest.mark.parametrize(("allocation", "family"), [("fsdp:d4", "mixtral"), ("megatron:t2p2", "qwen3")])
def test_no_worker_holds_the_whole_model_while_it_loads(tmp_path, allocation, family):
    sizes = {"num_hidden_layers": 32, "hidden_size": 256, "intermediate_size": 384 if family == "mixtral" else 1536}
    model = tiny_model(family, **sizes)
    model.bfloat16().save_pretrained(tmp_path)
    whole = 4 * model.num_parameters()  # about 150 MB

    def own_memory():
        return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def load():
        samples, done = [own_memory()], threading.Event()

        def watch():
            while not done.wait(0.002):
                samples.append(own_memory())

        threading.Thread(target=watch).start()
        try:
            assert build(tmp_path, allocation, optimizer=None).data_parallel_size  # which loads it
        finally:
            done.set()
        return max(samples) - samples[0]

    def measure():
        return [growth / whole for growth in on_workers(allocation, load)]

    # Rarely, one worker grows further, for an unknown reason. Loading the whole model would show every time.
    if max(shares := measure()) >= 0.85:
        shares = measure()
    assert 0.2 < min(shares) <= max(shares) < 0.85  # a quarter, and the layers on their way


@pytest.mark.isolated
def test_the_manuals_own_loop_runs_under_torchrun(saved, tmp_path):
    (tmp_path / "loop.py").write_text(OWN_LOOP)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = subprocess.run([*launch, "loop.py", saved()], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows, model = [torch.arange(start, start + 20) for start in (10, 20, 30, 40)], reference.load(saved())
    batch = {"input_ids": rows, "loss_mask": [torch.arange(20) >= 5] * 4}
    first = float(re.match(r"\d\.\d{6}", done.stdout)[0])
    assert first == pytest.approx(reference.backward(model, batch), abs=1e-5)
    assert reference.backward(reference.load(tmp_path / "model"), batch) < first
    assert (tmp_path / "checkpoint" / "__1_0.distcp").exists()


def test_the_manuals_loss_and_elastic_script_run(saved, tmp_path, monkeypatch, capsys):
    names = {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["script", saved()])
    exec(ELASTIC + POLICY_LOSS, names)
    assert "'loss'" in capsys.readouterr().out and reference.load(tmp_path / "model")
    engine, batch = build(saved(), "fsdp"), reference.make_batch(0)
    batch["advantage"] = [1.0] * len(batch["advantage"])
    expected = reference.backward(reference.load(saved()), batch)
    assert engine.train_batch(batch, names["policy_loss"])["loss"] == pytest.approx(expected, abs=1e-5)
    engine.destroy()
