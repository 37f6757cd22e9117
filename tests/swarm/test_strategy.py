"""`HivemindStrategy`, on real hivemind and Lightning."""

import contextlib
import importlib
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from shoal.errors import ClusterError
from shoal.swarm import HiveMindScheduler, HivemindStrategy
from tests.support import ROOT, wait_for
from tests.swarm.peer import LOOPBACK, batches, fit, halving, module_class, optimizer_of, read

pytestmark = pytest.mark.isolated
DELAYED = dict.fromkeys(
    ["delay_state_averaging", "delay_optimizer_step", "delay_grad_averaging", "offload_optimizer"], True
)
SECRET = "a secret of the tests"


@pytest.fixture
def strategy():
    made = []

    def make(target_batch_size=4, **options):
        # Once it has read the swarm's progress, hivemind also ends an epoch by the clock.
        defaults = {"host_maddrs": LOOPBACK, "tracker_opts": {"default_refresh_period": 600}}
        made.append(HivemindStrategy(target_batch_size, **defaults | options))
        return made[-1]

    yield make
    for one in made:
        one.shutdown()
    wait_for(lambda: not daemons(), "hivemind's daemons to end")


@pytest.fixture
def refused():
    error = importlib.import_module("lightning.pytorch.utilities.exceptions").MisconfigurationException
    return lambda words: pytest.raises(error, match=words)


def daemons():
    return [
        one
        for one in psutil.process_iter(["name", "status"])
        if one.info["name"] == "p2pd" and one.info["status"] != "zombie"
    ]


def address(strategy):
    return str(strategy.dht.get_visible_maddrs()[0])


def plain_training(steps, scheduled=False, size=4):
    layer = module_class()().layer
    scheduler = halving(optimizer := optimizer_of(layer.parameters()))
    for parameter in layer.parameters():  # as after hivemind's step with no gradient
        optimizer.state[parameter]["momentum_buffer"] = 0.01 * parameter.detach().clone()
    for inputs, targets in batches(steps, size=size):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(layer(inputs), targets).backward()
        optimizer.step()
        if scheduled:
            scheduler.step()
    return layer.state_dict()


@pytest.mark.parametrize(
    ("package", "options"),
    [
        ("lightning.pytorch", {}),
        ("pytorch_lightning", {"reuse_grad_buffers": True}),
        ("pytorch_lightning", {"offload_optimizer": True, "scheduler_fn": halving}),
    ],
    ids=["plain", "reusing", "offloaded"],
)
def test_alone_it_trains_as_plain_pytorch_does_on_the_target_batch(strategy, package, options):
    import hivemind

    def each_step(module):
        assert isinstance(module.trainer.optimizers[0], hivemind.Optimizer)
        assert isinstance(module.trainer.lr_scheduler_configs[0].scheduler, HiveMindScheduler)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    module_class("lightning.pytorch")  # so that both are imported
    module = module_class(package)(scheduled=True, each_step=each_step)
    trainer = fit(strategy(**options), module, batches(6), package)
    assert trainer.optimizers[0].local_epoch == 3 and trainer.strategy.num_peers == 1
    torch.testing.assert_close(module.layer.state_dict(), plain_training(3, scheduled=True))
    assert not trainer.strategy.dht.is_alive()


@pytest.mark.parametrize(
    "options", [{}, {"offload_optimizer": True, "scheduler_fn": halving}], ids=["plain", "offloaded"]
)
def test_a_checkpoint_keeps_its_epoch_and_its_rate(strategy, tmp_path, options):
    data, epochs = list(batches(8)), []
    fit(strategy(**options), module_class()(scheduled=True), data[:4]).save_checkpoint(tmp_path / "saved")
    module = module_class()(
        1, scheduled=True, each_step=lambda one: epochs.append(one.trainer.optimizers[0].local_epoch)
    )
    fit(strategy(**options), module, data[4:], checkpoint=tmp_path / "saved", max_epochs=2)
    assert epochs == [2, 2, 3, 3]
    torch.testing.assert_close(module.layer.state_dict(), plain_training(4, scheduled=True))


def test_an_offloaded_optimizer_follows_the_modules_scheduler_with_a_warning(strategy):
    module = module_class()(scheduled=True)
    with pytest.warns(UserWarning, match="scheduler_fn"):
        fit(strategy(offload_optimizer=True), module, batches(6))
    torch.testing.assert_close(module.layer.state_dict(), plain_training(3, scheduled=True))


def test_reused_gradients_are_not_zeroed_even_by_validation(strategy):
    class Zeroing(module_class()):
        def optimizer_zero_grad(self, *arguments):
            raise AssertionError

        def validation_step(self, *arguments):
            pass

        def val_dataloader(self):
            return batches(1)

    module = Zeroing()
    with pytest.warns(UserWarning, match="optimizer_zero_grad is disabled"):
        fit(strategy(reuse_grad_buffers=True), module, batches(4), val_check_interval=1)
    torch.testing.assert_close(module.layer.state_dict(), plain_training(2))
    assert module.optimizer_zero_grad.__func__ is Zeroing.optimizer_zero_grad


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("reuse", [False, True])
def test_16_bit_gradients_are_scaled_by_hivemind_and_unscaled_again(strategy, device, reuse):
    import hivemind
    from lightning.pytorch.plugins import MixedPrecision

    precision, module = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, 256)), module_class()()
    fit(strategy(reuse_grad_buffers=reuse), module, batches(6), plugins=[precision], accelerator=device, devices=1)
    assert isinstance(precision.scaler, hivemind.GradScaler)
    torch.testing.assert_close(module.layer.state_dict(), plain_training(3), atol=5e-3, rtol=0)


def test_a_gradient_that_is_not_finite_is_left_out(strategy):
    data, module = list(batches(4)), module_class()()
    fit(strategy(), module, [data[0], [data[1][0] * math.nan, data[1][1]], *data[1:]])
    torch.testing.assert_close(module.layer.state_dict(), plain_training(2))


def test_options_reach_hivemind(strategy):
    from hivemind.compression import Float16Compression, ScaledFloat16Compression

    codecs = {"grad_compression": Float16Compression(), "state_averaging_compression": ScaledFloat16Compression()}
    made = strategy(batch_size=3, run_id="mine", matchmaking_time=2, averager_opts={"bandwidth": 7}, **codecs)
    (swarm,) = fit(made, module_class()(), batches(2), accumulate_grad_batches=2).optimizers
    assert (swarm.batch_size_per_step, swarm.run_id, swarm.matchmaking_time) == (6, "mine", 2)
    assert swarm.state_averager.bandwidth == 7
    used = [averager.allreduce_kwargs["compression"] for averager in (swarm.grad_averager, swarm.state_averager)]
    assert used == list(codecs.values())


def test_it_listens_on_tcp_and_quic_and_peers_reach_it_by_either(strategy, monkeypatch):
    first = strategy(host_maddrs=None, secret=False)
    (daemon,) = daemons()
    assert {(one.type.name, one.laddr.ip) for one in daemon.net_connections()} == {
        ("SOCK_STREAM", "0.0.0.0"),
        ("SOCK_DGRAM", "0.0.0.0"),
    }
    assert {"-natPortMap=0", "-relay=0", "-autonat=0"} <= set(daemon.cmdline())
    first.dht.store("key", "value", time.time() + 100)
    tcp, quic = sorted(map(str, first.dht.get_visible_maddrs()))
    monkeypatch.setenv("PL_INITIAL_PEERS", quic.replace("quic-v1", "quic"))
    for peers in (None, [tcp], f"{tcp}, {quic}"):
        assert strategy(initial_peers=peers).dht.get("key").value == "value"


def test_a_founder_beyond_loopback_makes_a_secret_and_keeps_it(strategy, refused, capsys, monkeypatch, tmp_path):
    def secret_file():
        return Path(re.search("SHOAL_SWARM_SECRET.*: cat (.*)", printed := capsys.readouterr().out)[1]), printed

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    strategy().shutdown()
    assert not list(tmp_path.iterdir())
    first = strategy(host_maddrs=None)
    path, printed = secret_file()
    secret = path.read_text().strip()
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777, len(secret)) == (0o600, 0o700, 64)
    assert secret not in printed + "".join(word for daemon in daemons() for word in daemon.cmdline())
    first.dht.store("key", "value", time.time() + 100)
    with refused(f"needs its secret.*it is in {path}"):
        strategy(initial_peers=[address(first)], host_maddrs=None)
    with pytest.raises(ClusterError, match="the same secret"):
        strategy(initial_peers=[address(first)])
    assert strategy(initial_peers=[address(first)], secret=path.read_text()).dht.get("key").value == "value"

    strategy(announce_maddrs="/ip4/192.0.2.1/tcp/31337")
    assert secret_file()[0] == path and path.read_text().strip() == secret
    monkeypatch.chdir(tmp_path)
    strategy(host_maddrs=None)
    assert secret_file()[0].read_text().strip() != secret


def test_a_codec_that_cannot_carry_the_values_is_refused(strategy, refused):
    from hivemind import compression

    class Negating(compression.Float16Compression):
        def compress(self, tensor, info, allow_inplace=False):
            return super().compress(-tensor, info)

        def extract(self, serialized):  # peers never call this: they know a codec only by its number
            return -super().extract(serialized)

    half, uniform = compression.Float16Compression(), compression.Uniform8BitQuantization()
    for name in ("grad_compression", "state_averaging_compression", "load_state_compression"):
        for codec in (uniform, compression.Quantile8BitQuantization(), Negating()):
            for given in (codec, compression.SizeAdaptiveCompression(1 << 16, half, codec)):
                with refused(f"{name}: {type(codec).__name__} cannot carry.*use Float16Compression"):
                    strategy(**{name: given})
    assert not daemons()

    class WithAdam(module_class()):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    with refused("load_state_compression: ScaledFloat16Compression cannot carry torch.float32 scalars"):
        fit(strategy(load_state_compression=compression.ScaledFloat16Compression()), WithAdam(), batches(1))
    with refused("grad_compression: Float16Compression cannot carry torch.bfloat16 values"):
        fit(strategy(grad_compression=half), module_class()(), batches(1), precision="bf16-true")


def test_an_option_that_would_be_ignored_or_fail_later_is_refused(strategy, refused):
    from hivemind.compression import Float16Compression

    for words, options in {
        "must be one of hivemind's codecs": {"grad_compression": Float16Compression},
        "grad_compression cannot apply": {"use_local_updates": True, "grad_compression": Float16Compression()},
        "reuse_grad_buffers cannot apply": {"use_local_updates": True, "reuse_grad_buffers": True},
        "auxiliary peer trains nothing": {"auxiliary": True},
        "average_state_every must be": {"average_state_every": 0},
        "averager_opts nor hivemind takes bandwith": {"averager_opts": {"bandwith": 1}},
        "compression cannot be given to averager_opts": {"averager_opts": {"compression": Float16Compression()}},
        "tracker_opts nor hivemind takes period": {"tracker_opts": {"period": 1}},
        "hivemind ignores quic": {"quic": False},
        "host_maddrs is empty": {"host_maddrs": []},
        "announce_maddrs: '192.0.2.1' is not an address": {"announce_maddrs": ["192.0.2.1"]},
        "needs use_relay": {"use_auto_relay": True, "use_relay": False},
        "Nobody can join": {"client_mode": True},
        "secret must be text, not a bytes": {"secret": b"of the tests"},
    }.items():
        with refused(words):
            strategy(**options)
    assert not daemons()


def test_bad_settings_are_refused_with_the_fix(strategy, refused, monkeypatch):
    class Two(module_class()):
        automatic_optimization = False

        def configure_optimizers(self):
            return [optimizer_of(self.parameters()), optimizer_of(self.parameters())]

    with refused("one optimizer.*gives 2"):
        fit(strategy(), Two(), batches(1))
    with refused(r"cannot be inferred.*batch_size="):
        fit(strategy(), module_class()(), [object()])
    with refused("'192.0.2.1:31337' is not an address"):
        strategy(initial_peers="192.0.2.1:31337")
    with refused("takes grad_compresion"):
        strategy(grad_compresion=None)
    gone = address(first := strategy())
    first.shutdown()
    with pytest.raises(ClusterError, match=f"Cannot reach any of the initial peers: {gone}"):
        strategy(initial_peers=[gone])
    monkeypatch.setitem(sys.modules, "hivemind", None)
    with refused(r"needs hivemind.*shoal\[swarm\]"):
        strategy()


def test_the_manuals_script_learns(tmp_path, monkeypatch):
    (script,), names = re.findall("```python(.*?)```", (ROOT / "docs" / "swarm.md").read_text(), re.S), {}
    monkeypatch.setenv("SHOAL_SWARM_SECRET", SECRET)
    monkeypatch.chdir(tmp_path)
    exec(script, names)
    torch.testing.assert_close(names["trainer"].model.layer.weight.data.cpu(), torch.ones(1, 8), atol=0.01, rtol=0)


async def download_from(peer, dht, node):
    from hivemind.optim.state_averager import TrainingStateAverager
    from hivemind.p2p import P2PHandlerError
    from hivemind.proto.averaging_pb2 import DownloadRequest

    stub = TrainingStateAverager.get_stub(node.p2p, peer, namespace="lightning_run_state_averager")
    try:
        return len([part async for part in await stub.rpc_download_state(DownloadRequest())])
    except P2PHandlerError as error:
        return str(error)


def test_only_those_with_the_secret_and_the_same_model_get_in(strategy, refused):
    import functools

    import hivemind

    def each_step(module):
        for secret in (None, "another"):
            with pytest.raises(ClusterError, match="the same secret"):
                strategy(initial_peers=[address(first)], secret=secret)
        download = functools.partial(download_from, first.dht.peer_id)
        quiet = {"nat_port_map": False, "auto_nat": False, "use_relay": False}
        stranger = hivemind.DHT([address(first)], start=True, ensure_bootstrap_success=False, **quiet)
        try:
            assert "no proof of the swarm's secret" in stranger.run_coroutine(download)
            assert stranger.get("lightning_run_shoal_roster_1", latest=True) is None
        finally:
            stranger.shutdown()
        member = strategy(8, initial_peers=[address(first)], secret=SECRET, use_local_updates=True)
        assert member.dht.run_coroutine(download) >= 2
        with refused(
            r"target_batch_size is 8 here, and 4 on .*\n.*use_local_updates is True here.*\n"
            r".*layer.weight\[1, 5\] here, and layer.weight\[1, 4\]"
        ):
            fit(member, module_class()(width=5), batches(1))

    first = strategy(secret=SECRET)
    fit(first, module_class()(each_step=each_step), batches(1))


def test_a_round_begins_once_every_peer_is_ready_and_not_before(strategy):
    import hivemind
    from hivemind.averaging.control import AveragingStage

    from shoal.swarm._lightning.matchmaking import prompt_rounds
    from shoal.swarm._lightning.peer_registry import PeerRegistry

    def are_still_looking(controls):
        """After many turns of each peer's DHT, which take longer than a round does to begin."""
        for registry in registries * 10:
            registry.refresh()
        return all(control.stage is AveragingStage.LOOKING_FOR_GROUP for control in controls)

    first = strategy(secret=SECRET)
    dhts = [first.dht, *(strategy(initial_peers=[address(first)], secret=SECRET).dht for _ in range(2))]
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        # A round that waited out this time would outlast the test.
        options, averagers = {"prefix": "test", "min_matchmaking_time": 1000, "start": True}, []
        for number, dht in enumerate(dhts):
            with prompt_rounds("run"):
                averagers.append(hivemind.DecentralizedAverager([torch.full([5], float(number))], dht, **options))
            cleanup.callback(averagers[-1].shutdown)
        registries = [PeerRegistry(dht, "run", {}) for dht in dhts]
        for registry in registries:
            cleanup.callback(registry.leave)

        controls = [averager.step(wait=False) for averager in averagers[:2]]
        assert are_still_looking(controls)  # the third is missing
        controls.append(averagers[2].step(wait=False, require_trigger=True))
        assert are_still_looking(controls)  # it is there, and is still computing
        controls[2].allow_allreduce()
        assert [len(control.result(60)) for control in controls] == [3, 3, 3]

        controls = [averager.step(wait=False) for averager in averagers[:2]]
        registries[2].leave()
        assert [len(control.result(60)) for control in controls] == [2, 2]


@pytest.fixture(scope="module")
def launcher():
    with subprocess.Popen([sys.executable, "-m", "tests.swarm.peer"], cwd=ROOT, stdin=subprocess.PIPE) as process:
        yield process


@pytest.fixture
def start(launcher, tmp_path):
    """Starts a swarm, with a process for each count of batches."""

    def start(name, counts, **options):
        (folder := tmp_path / name).mkdir()
        for number, count in enumerate(counts):
            launcher.stdin.write(json.dumps([str(folder), number, count, len(counts), options]).encode() + b"\n")
        launcher.stdin.flush()
        return folder

    yield start
    for path in tmp_path.glob("*/pid-*"):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(read(path), signal.SIGKILL)


def outcome(folder, number):
    assert read(folder / f"exit-{number}") == 0
    return read(folder / f"outcome-{number}")


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"matchmaking_time": 1}, id="quick"),
        *(
            pytest.param({}, marks=pytest.mark.slow, id=f"{n}")
            for n in range(int(os.environ.get("SWARM_REPEATS", "1")))
        ),
    ],
)
def test_two_peers_with_different_seeds_end_on_equal_weights(start, options):
    for swarm in [start("plain", [16, 16], secret=SECRET, **options), start("delayed", [16, 16], **DELAYED, **options)]:
        one, other = outcome(swarm, 0), outcome(swarm, 1)
        print(swarm.name, one, other)
        assert one["peers"] == other["peers"] == 2 and one["epoch"] == other["epoch"] >= 2
        assert one["weights"] == other["weights"]
    assert not daemons()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, DELAYED], ids=["plain", "delayed"])
def test_a_peer_that_leaves_early_or_is_killed_stalls_nobody(start, options):
    # A round that waited out this timeout would outlast the test's own.
    options = options | {"matchmaking_time": 1, "averaging_timeout": 200}
    left, killed = start("left", [16, 80], **options), start("killed", [16, 80], **options)
    wait_for((killed / "epoch-0-1").exists, "a round")
    os.killpg(read(killed / "pid-0"), signal.SIGKILL)
    for swarm in (left, killed):
        print(swarm.name, outcome(swarm, 1))
        assert outcome(swarm, 1)["epoch"] >= 8
