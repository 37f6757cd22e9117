"""`shoal sft --swarm` and `shoal grpo --swarm`, on real hivemind. Most peers are threads, to share a fork server."""

import asyncio
import contextlib
import copy
import itertools
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from shoal._base.fault_points import fault_hooks
from shoal.cli import main
from shoal.errors import ConfigError
from shoal.recipes._progress import Display
from shoal.train._loop.sample_order import SampleOrder
from tests.cli import reference
from tests.cli.conftest import data, metrics, model, sft, shoal, tiny_folder, write_sums  # noqa: F401
from tests.grpo.conftest import SMALL, VARIETY, assert_same_weights, policy, samples  # noqa: F401
from tests.support import GSM8K, events, status, wait_for
from tests.swarm.members import BarePeer, keys, linked, random_changes, the_weights  # noqa: F401

pytestmark = pytest.mark.isolated
SECRET = "the secret of the tests' swarms"
HERE = ["--swarm-listen", "127.0.0.1"]


def daemons():
    found = psutil.process_iter(["name", "status"])
    return [one for one in found if one.info["name"] == "p2pd" and one.info["status"] != "zombie"]


def address(run):
    wait_for((run / "swarm/address").exists, f"{run.name} to join")
    return (run / "swarm/address").read_text().strip()


def told(run, kind):
    return [event["message"] for event in events(run, kind)]


class Swarm:
    """`hooks[name, n] = action` calls it once, after that peer reports step n. Its run commits nothing meanwhile."""

    def __init__(self, folder, words):
        self.folder, self.words, self.hooks, self.runs = folder, words, {}, {}

    def start(self, name, *words, through="a"):
        join = "new" if name == through else address(self.folder / through)
        words = [*self.words, "--out", self.folder / name, "--swarm", join, *words]
        self.runs[name] = done = Future()
        threading.Thread(target=lambda: done.set_result(main([*map(str, words)])), name=name, daemon=True).start()
        return self.folder / name

    def finish(self):
        assert {name: run.result(200) for name, run in self.runs.items()} == dict.fromkeys(self.runs, 0)
        first, *others = self.runs
        for other in others:
            assert_same_weights(self.folder / first, self.folder / other, atol=0)
        assert not self.hooks, "a step was never reached"


@pytest.fixture
def swarm(model, data, tmp_path, monkeypatch):  # noqa: F811
    settings = ["--steps", 8, "--swarm-steps", 3, "--lr", 1e-3, "--swarm-min-peers", 2, "--device", "cpu", *HERE]
    made, on_report = Swarm(tmp_path, ["sft", "--model", model, "--data", data, *settings]), Display.on_report

    def hooked(display, row, checkpoint):
        on_report(display, row, checkpoint)
        made.hooks.pop((threading.current_thread().name, row["step"]), lambda: None)()

    monkeypatch.setenv("SHOAL_SWARM_SECRET", SECRET)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # each peer would take every core
    monkeypatch.setattr(Display, "on_report", hooked)
    yield made
    wait_for(lambda: not daemons(), "hivemind's daemons to end")


def plain_diloco(folder, rows, batches, lr, momentum):
    """Rounds of three steps, with no rounding. `batches` has each peer's rows for each step."""
    shared, steps = reference.load(folder), len(batches[0])
    outer_optimizer = torch.optim.SGD(shared.parameters(), lr, momentum, nesterov=True)
    peers = [copy.deepcopy(shared) for _ in batches]
    optimizers = [torch.optim.AdamW(peer.parameters(), weight_decay=0) for peer in peers]
    for start in range(0, steps, 3):
        tokens = [0] * len(peers)
        for number, (peer, optimizer) in enumerate(zip(peers, optimizers, strict=True)):
            peer.load_state_dict(shared.state_dict())
            for step in range(start, min(start + 3, steps)):
                optimizer.param_groups[0]["lr"] = 1e-3 * (1 + math.cos(math.pi * step / steps)) / 2
                reference.mean_loss(peer, batch := [rows[row] for row in batches[number][step]])
                torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                tokens[number] += sum(int((labels != -100).sum()) for _, labels in batch)
        for ours, *theirs in zip(shared.parameters(), *(peer.parameters() for peer in peers), strict=True):
            ours.grad = sum(n / sum(tokens) * (ours - one).detach() for n, one in zip(tokens, theirs, strict=True))
        outer_optimizer.step()
    return shared


@pytest.mark.parametrize(
    "layouts",
    [
        (["--workers", 2, "--micro-batch-tokens", 100], []),
        (["--engine", "fsdp:d2"], []),
        (["--engine", "megatron:t2"], ["--engine", "megatron:p2"]),
        pytest.param((["--device", "cuda", "--dtype", "float32"], []), marks=pytest.mark.gpu),
        pytest.param((["--device", "cuda", "--dtype", "float32", "--engine", "fsdp"], []), marks=pytest.mark.gpu),
    ],
    ids=["whole", "fsdp", "megatron", "cuda", "cuda-fsdp"],
)
def test_two_unlike_peers_match_diloco_in_plain_pytorch(swarm, model, data, tmp_path, layouts):  # noqa: F811
    held_out = write_sums(tmp_path / "held-out.jsonl", 5, seed=1)
    swarm.words += ["--swarm-lr", 0.7, "--swarm-momentum", 0.9, "--eval-data", held_out, "--swarm-wait", 200]
    runs = swarm.start("a", *layouts[0]), swarm.start("b", "--batch-size", 2, *layouts[1])
    if "--workers" in layouts[0]:  # at a round's end, and it changes nothing
        swarm.hooks["a", 3] = lambda: os.kill(status(runs[0])["workers"][0]["pid"], signal.SIGKILL)
    swarm.finish()

    seeds = [json.loads((run / "identity.json").read_text())["seed"] for run in runs]
    orders = [SampleOrder(20, size, seed, shuffle=True) for size, seed in zip((8, 2), seeds, strict=True)]
    batches = [[order.samples(step) for step in range(8)] for order in orders]
    plain = plain_diloco(model, reference.encode(model, data), batches, 0.7, 0.9)
    first, ours, theirs = (
        torch.nn.utils.parameters_to_vector(one.parameters()).detach()
        for one in (reference.load(model), reference.load(runs[0] / "model"), plain)
    )
    assert seeds[0] != seeds[1] and (ours - theirs).norm() < 0.02 * (theirs - first).norm()
    loss = reference.mean_loss(reference.load(runs[0] / "model"), reference.encode(model, held_out))
    tokens = sum(sum(metrics(run, "target_tokens")) for run in runs)
    for run in runs:
        assert metrics(run, "step") == list(range(1, 9)) and metrics(run, "eval_loss") == pytest.approx(
            [loss], abs=1e-5
        )
        assert metrics(run, "swarm_tokens")[-1] == tokens and not told(run, "fetching")
        assert metrics(run, "swarm_bytes")[-1] <= 3 * 2 * 1.03 * len(ours)


def test_a_peer_of_four_sends_half_as_much_again_as_one_of_two_and_no_rounding_is_lost(keys):  # noqa: F811
    async def most_bytes(count, rounds=5):
        changes, tokens = random_changes(count), range(1, count + 1)
        async with linked(keys, count) as members:
            await asyncio.gather(*map(BarePeer.train, members, changes, tokens, [rounds] * count, [count] * count))
        # The error is that of one round's two roundings, however many rounds there were.
        step = np.abs(changes).max() / 127
        np.testing.assert_allclose(the_weights(members), -rounds * np.average(changes, 0, tokens), atol=step, rtol=0)
        return max(member.links.bytes for member in members)

    assert asyncio.run(most_bytes(4)) <= 1.6 * asyncio.run(most_bytes(2))


def test_a_peer_of_another_protocol_is_refused(keys):  # noqa: F811
    async def run():
        async with linked(keys, 1) as (earlier,):
            earlier.links._facts = {"--steps": 1}  # noqa: SLF001  # as before the protocol had a number
            newcomer = BarePeer(30).links
            await newcomer.open("a secret", keys / "key-1", "/ip4/127.0.0.1/tcp/0", None)
            try:
                await newcomer.reach({earlier.links.name: earlier.links.addresses})
                with pytest.raises(ConfigError, match=r"version 2 of the swarm's protocol.*version 1\. Install"):
                    await newcomer.enter({"--steps": 1}, needs_company=True)
            finally:
                await newcomer.close()

    asyncio.run(run())


def test_a_slow_peer_gives_what_it_has_and_skips_ahead(swarm, tmp_path):
    swarm.words += ["--swarm-steps", 50, "--steps", 100, "--lora", 2]
    swarm.hooks["b", 1] = lambda: wait_for(lambda: 50 in metrics(tmp_path / "a", "step"), "the other's round")
    swarm.start("a", "--swarm-wait", 200), swarm.start("b", "--swarm-wait", 0)
    swarm.finish()
    steps = metrics(tmp_path / "b", "step")
    assert 49 not in steps and {1, 51, 100} <= set(steps) and "from 2 peers" in told(tmp_path / "a", "round")[0]


def test_a_change_that_is_not_finite_is_left_out_and_a_wrong_state_is_fetched_again(swarm, tmp_path, monkeypatch):
    rounds = itertools.count(1)

    def poison(plan, step, change):
        if step == 3 and plan.wait == 199:
            change[7] = math.nan

    def miscount(state):
        if next(rounds) == 4:  # the second peer to finish the second round
            state *= 1.001

    monkeypatch.setitem(fault_hooks, "swarm.offering", poison)
    monkeypatch.setitem(fault_hooks, "swarm.outer_step", miscount)
    swarm.words += ["--steps", 12]
    runs = swarm.start("a", "--swarm-wait", 199), swarm.start("b")
    swarm.finish()
    assert told(runs[0], "not_finite") and "from 1 peer." in told(runs[1], "round")[0]
    assert sorted((len(told(run, "digest_differs")), len(told(run, "fetching"))) for run in runs) == [(0, 0), (1, 1)]
    assert all(math.isfinite(loss) for run in runs for loss in metrics(run, "loss"))


def test_a_founder_that_fails_saves_and_comes_back_by_the_same_command(swarm, tmp_path):
    def kill_daemon():
        port = address(tmp_path / "a").split("/")[4]
        (daemon,) = (one for one in daemons() if f"/tcp/{port}" in " ".join(one.cmdline()))
        daemon.kill()
        wait_for(lambda: told(tmp_path / "b", "peer_left"), "the other to notice")

    swarm.words += ["--steps", 14]
    swarm.hooks["a", 4] = kill_daemon
    swarm.hooks["a", 10] = lambda: os.kill(status(tmp_path / "a")["workers"][0]["pid"], signal.SIGKILL)
    swarm.start("a"), swarm.start("b")
    assert swarm.runs["a"].result(200) == 1 and "daemon has died" in status(tmp_path / "a")["error"]["message"]
    before = address(tmp_path / "a")
    swarm.start("a")
    swarm.finish()
    assert address(tmp_path / "a") == before and len(told(tmp_path / "b", "peer_joined")) == 2


def test_a_newcomer_whose_swarm_has_gone_while_it_loaded_does_not_train_alone(swarm, sft, monkeypatch):  # noqa: F811
    from shoal.recipes._run.swarm import Member

    def late(*arguments, enter=Member.enter):
        swarm.start("b")
        if threading.current_thread() is threading.main_thread():
            swarm.finish()
        return enter(*arguments)

    there, start = address(swarm.start("a")), swarm.start
    swarm.start = lambda name: name in swarm.runs or start(name)
    monkeypatch.setattr(Member, "enter", late)
    assert "went away while this one was loading" in sft(*swarm.words[1:], "--swarm", there, expect=2).err


def test_after_all_have_stopped_the_furthest_checkpoint_wins_even_at_a_url(swarm, tmp_path, monkeypatch):
    def stop():
        raise ConfigError("stop")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    swarm.words += ["--steps", 40, "--swarm-steps", 30, "--swarm-min-peers", 1]
    swarm.hooks["a", 3] = swarm.hooks["b", 20] = stop
    founder = "--out", f"local://{tmp_path}/a", "--swarm-min-peers", 2
    swarm.start("a", *founder)
    there = wait_for(lambda: [*tmp_path.glob("cache/shoal/swarms/*/address")], "the founder")[0]
    (tmp_path / "contact/swarm").parent.mkdir()
    (tmp_path / "contact/swarm").symlink_to(there.parent)
    swarm.start("b", through="contact")
    assert [run.result(200) for run in swarm.runs.values()] == [2, 2]
    before, stopped_at = there.read_text(), status(tmp_path / "b")["step"]
    there.unlink()
    swarm.start("a", *founder)
    wait_for(lambda: events(tmp_path / "a", "run_started")[1:] and told(tmp_path / "a", "waiting"), "the founder")
    swarm.start("b", "--swarm-min-peers", 2, through="contact")
    swarm.finish()
    assert there.read_text() == before and len(told(tmp_path / "b", "fetching")) <= 1
    assert f"state at step {stopped_at}" in told(tmp_path / "a", "fetching")[0]


def test_bad_input_is_refused_with_the_cause(swarm, sft, model, tmp_path, monkeypatch):  # noqa: F811
    def refused(*words):
        started = time.monotonic()
        error = sft(*swarm.words[1:], "--swarm", there, *words, expect=2).err
        assert time.monotonic() - started < 15 and SECRET not in error
        return error

    there = address(swarm.start("a"))
    closed, stranger = there.replace(there.split("/")[4], "9", 1), tiny_folder(tmp_path / "other", "qwen3")
    assert "'127.0.0.1:31337' is not an address" in refused("--swarm", "127.0.0.1:31337")
    assert f"Cannot reach the swarm at {closed}" in refused("--swarm", closed)
    assert "Address already in use" in refused("--swarm-listen", f"127.0.0.1:{there.split('/')[4]}")
    assert "--swarm-announce must be like" in refused("--swarm-announce", "80")
    assert "--deterministic" in refused("--deterministic") and "--no-shuffle" in refused("--no-shuffle")
    error = refused("--model", stranger, "--swarm-steps", 4, "--lora", 2)
    assert all(text in error for text in ("--model is weights", "--swarm-steps is 4 here, and 3 on", "--lora is 2"))
    (secret := tmp_path / "secret").write_text("short")
    assert "16 to 1,024 characters" in refused("--swarm-secret-file", secret)
    secret.write_text("another secret, as long as any")
    error = refused("--swarm-secret-file", secret)
    assert "has another secret" in error and "chmod 600" in error
    monkeypatch.delenv("SHOAL_SWARM_SECRET")
    assert "needs its secret" in refused()
    assert "--swarm-steps needs --swarm" in sft("--swarm-steps", 4, expect=2).err
    assert not told(tmp_path / "a", "peer_joined")

    secret.write_text(f"{SECRET}\r\n", "utf-16")
    swarm.start("b", "--swarm-secret-file", secret)
    swarm.finish()
    assert "would lock them out" in refused("--swarm", "new", "--out", tmp_path / "a", "--steps", 9)
    assert not (tmp_path / "a/swarm/secret").exists()


def test_grpo_peers_sample_differently_and_end_on_the_same_weights(swarm, policy):  # noqa: F811
    swarm.words = ["grpo", *swarm.words[1:], "--model", policy, "--reward", VARIETY, *SMALL, "--reward-workers", 1]
    runs = swarm.start("a"), swarm.start("b", "--samplers", 1)
    swarm.finish()
    assert samples(runs[0])[0] != samples(runs[1])[0] and all("from 2 peers" in one for one in told(runs[0], "round"))


@contextlib.contextmanager
def commands(folder):
    started = []

    def start(*words, enter=()):
        with (folder / f"output-{len(started)}").open("w") as output:
            command = [*enter, sys.executable, "-m", *map(str, words)]
            started.append(subprocess.Popen(command, cwd=folder, stdout=output, start_new_session=True))
        return started[-1]

    try:
        yield start
    finally:
        for process in started:
            process.kill()
            process.wait()


@pytest.mark.skipif(not GSM8K.exists(), reason="needs GSM8K")
@pytest.mark.parametrize("sent", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_three_peers_on_gsm8k_with_the_founder_lost_and_one_late(swarm, model, tmp_path, monkeypatch, sent):  # noqa: F811
    """The founder is a process, and the others join by the line that it prints."""
    monkeypatch.delenv("SHOAL_SWARM_SECRET")
    monkeypatch.chdir(tmp_path)
    Path("gsm8k.jsonl").write_text("".join((GSM8K / "train.jsonl").read_text().splitlines(True)[:300]))
    local = ["--swarm-min-peers", 2, "--swarm-timeout", 5, "--swarm-wait", 200, "--device", "cpu", *HERE]
    settings = ["--data", "gsm8k.jsonl", "--steps", 40, "--swarm-steps", 5, "--lr", 3e-3, "--batch-size", 2]
    settings += ["--max-length", 512]
    a, b, c = (tmp_path / name for name in "abc")

    def lose_founder():
        founder.send_signal(sent)
        wait_for(lambda: len(daemons()) == 1 or sent == signal.SIGSTOP, "its daemon to end")

    with commands(tmp_path) as start:
        founder = start("shoal", "sft", "--swarm", "new", "--model", model, *settings, *local, "--out", a)
        lines = wait_for(lambda: "runs/peer" in (text := Path("output-0").read_text()) and text, "the line").split("\n")
        secret = (a / "swarm/secret").rename("swarm.secret")
        assert secret.stat().st_mode & 0o777 == 0o600 and secret.read_text().strip() not in "".join(lines)
        (invitation,) = (line for line in lines if "runs/peer" in line)
        swarm.words = [*shlex.split(invitation)[1:], *local]
        swarm.hooks["b", 13] = lose_founder
        swarm.start("b")
        wait_for(lambda: told(b, "peer_left"), "the founder's loss")
        swarm.start("c", through="b")
        swarm.finish()
    rounds = told(b, "round")
    assert len(rounds) == 8 and sum("from 2 peers" in one for one in rounds) >= 6
    assert metrics(c, "step")[0] > 10 and told(c, "fetching") and metrics(b, "step") == list(range(1, 41))
    assert sum(metrics(c, "loss")[-5:]) < 0.9 * sum(metrics(b, "loss")[:5])


def test_peers_that_were_cut_apart_find_each_other_again(swarm, tmp_path):
    from tests.cluster.machines import Machines

    (private := tmp_path / "private").mkdir()
    machines, a, b = Machines(1, private), tmp_path / "a", tmp_path / "b"
    swarm.words = [*swarm.words, "--steps", 30, "--swarm-timeout", 2, "--swarm-wait", 200]
    swarm.hooks["a", 7] = lambda: machines.cut(machines.others[0])
    swarm.start("a", "--swarm-listen", machines.here.addresses["slow"])
    with commands(tmp_path) as start:
        there = ["--swarm-listen", machines.others[0].addresses["slow"], "--swarm", address(a), "--out", b]
        other = start("shoal", *swarm.words, *there, enter=machines.others[0].enter)
        wait_for(lambda: told(a, "peer_left") and told(b, "peer_left"), "both to notice")
        machines.mend()
        swarm.finish()
        assert other.wait(60) == 0
    assert_same_weights(a, b, atol=0)
