"""One format for every layout of both engines."""

import itertools
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from shoal._base import atomic_writes
from shoal._base.fault_points import fault_hooks
from shoal._lm._model import export
from shoal._step.shard_blocks import Block, Region, flat_range
from shoal.engine._state import block_exchange as _exchange
from shoal.errors import CheckpointError, ConfigError
from shoal.train._worker.context import current_call
from tests.engine import reference, support
from tests.engine.support import assert_close, build, on_workers, own_rows

BATCHES = [reference.make_batch(seed) for seed in range(5)]


@pytest.fixture
def engine(saved, tmp_path):
    engine = build(saved(), "fsdp")
    engine.train_batch(BATCHES[0])
    engine.save(tmp_path / "saved")
    yield engine
    engine.destroy()


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_run_that_changes_layout_and_engine_at_every_step_matches_plain_pytorch(saved, tmp_path, family):
    folder, path = saved(family), tmp_path / "saved"

    def steps(*turns):
        for index, allocation in turns:
            engine = build(folder, allocation)
            if index:
                engine.load(path)
            engine.train_batch(own_rows(engine, BATCHES[index]))
            engine.save(path)
            engine.destroy()

    on_workers(4, lambda: steps(*enumerate(["fsdp:d2t2", "megatron:d2p2", "fsdp:d4r2", "megatron:d2t2"])))
    steps((4, "fsdp"))
    reference.train(model := reference.load(folder), BATCHES)
    state = {f"weights.{name}": torch.empty_like(parameter) for name, parameter in model.named_parameters()}
    dcp.load(state, checkpoint_id=path, no_dist=True)  # torch's own reader
    assert_close(list(state.values()), list(model.parameters()))
    assert [entry.name for entry in tmp_path.iterdir()] == ["saved"]


@pytest.mark.parametrize("allocation", ["fsdp", "megatron"])
def test_an_engine_with_no_optimizer_loads_the_weights_alone(engine, saved, tmp_path, allocation):
    frozen = build(saved(), allocation, optimizer=None)
    frozen.forward_batch(BATCHES[1])
    frozen.load(tmp_path / "saved")
    assert_close(frozen.forward_batch(BATCHES[1]), engine.forward_batch(BATCHES[1]))
    assert frozen.offload().bytes < engine.offload().bytes / 2
    frozen.save(tmp_path / "weights")
    frozen.destroy()

    engine.onload()
    engine.export(tmp_path / "model")
    engine.load(tmp_path / "weights")  # its optimizer starts afresh
    engine.train_batch(BATCHES[1])
    reference.train(model := reference.load(tmp_path / "model"), BATCHES[1:2])
    assert_close(support.weights(engine), dict(model.named_parameters()))


class Explosive:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, "has no engine.json"),
        (lambda path: (path / ".metadata").unlink(), "hidden ones too"),
        (lambda path: (path / ".metadata").write_bytes(b"\x80\x04junk"), "damaged"),
        (
            lambda path: (path / ".metadata").write_bytes(pickle.dumps(Explosive(path / "ran"))),
            "would call posix.mkdir",
        ),
        (lambda path: (path / "__0_0.distcp").unlink(), "No such file"),
        (lambda path: os.truncate(path / "__0_0.distcp", 5000), "does not match its checksum"),
        (lambda path: (path / "engine.json").write_text("{"), "Cannot read"),
        (lambda path: (path / "engine.json").write_text(json.dumps({"format": 2, "step": []})), "Upgrade Shoal"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_changes_nothing(engine, tmp_path, damage, words):
    engine.train_batch(BATCHES[1])
    before = support.weights(engine)
    damage(tmp_path / "saved")
    with pytest.raises(CheckpointError, match=words):
        engine.load(tmp_path / "saved")
    assert_close(support.weights(engine), before, 0)
    assert not (tmp_path / "saved" / "ran").exists()


def test_changed_bytes_are_found_before_anything_loads(engine, tmp_path):
    engine.train_batch(BATCHES[1])
    before, data = support.weights(engine), bytearray((file := tmp_path / "saved" / "__0_0.distcp").read_bytes())
    data[5000] ^= 1
    file.write_bytes(data)
    with pytest.raises(CheckpointError, match="does not match its checksum"):
        engine.load(tmp_path / "saved")
    assert_close(support.weights(engine), before, 0)


@pytest.mark.parametrize(
    ("overrides", "settings", "words"),
    [({"intermediate_size": 64}, {}, r"was \(32, 48\) and is \(32, 64\)"), ({}, {"lora_rank": 2}, "LoRA rank")],
)
def test_another_models_checkpoint_is_refused(engine, saved, tmp_path, overrides, settings, words):
    other = build(saved(**overrides), "fsdp", **settings)
    with pytest.raises(ConfigError, match=words):
        other.load(tmp_path / "saved")
    other.destroy()


def test_adapters_of_another_scale_are_refused(saved, tmp_path):
    first, second = (build(saved(), "fsdp", lora_rank=2, lora_alpha=alpha) for alpha in (None, 1))
    first.save(tmp_path / "saved")
    with pytest.raises(ConfigError, match="lora_alpha=4"):
        second.load(tmp_path / "saved")
    first.destroy()
    second.destroy()


def test_a_save_replaces_no_files_of_the_users(engine, saved, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(CheckpointError, match=r"holds notes\.txt"):
        engine.save(tmp_path)
    with pytest.raises(CheckpointError, match="Not a directory"):
        engine.save(tmp_path / "notes.txt")
    with pytest.raises(ConfigError, match="the training began with"):
        engine.export(saved())
    assert (tmp_path / "notes.txt").read_text() == "mine" and reference.load(saved())

    dcp.save({"mine": torch.ones(2)}, checkpoint_id=tmp_path / "torch", no_dist=True)
    with pytest.raises(CheckpointError, match=r"no engine\.json that this Shoal wrote"):
        engine.save(tmp_path / "torch")
    assert "mine" in dcp.FileSystemReader(tmp_path / "torch").read_metadata().state_dict_metadata


def test_a_save_that_was_killed_between_two_renames_on_nfs_leaves_the_last_one(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(atomic_writes, "exchange", lambda *_: False)
    before = support.weights(engine)
    (tmp_path / "saved").rename(tmp_path / ".replaced-saved")
    engine.train_batch(BATCHES[1])
    engine.load(tmp_path / "saved")
    assert_close(support.weights(engine), before, 0)
    engine.save(tmp_path / "saved")
    assert [entry.name for entry in tmp_path.iterdir()] == ["saved"]


def test_an_export_replaces_an_earlier_one_and_nothing_else(engine, saved, tmp_path, monkeypatch, caplog):
    out, theirs = tmp_path / "out", shutil.copytree(saved(), tmp_path / "theirs")
    with pytest.raises(CheckpointError, match=r"not as Shoal wrote them: config\.json.*model\.safetensors"):
        engine.export(theirs)
    assert_close(reference.load(theirs).state_dict(), reference.load(saved()).state_dict(), 0)

    engine.export(out)
    for folder in (tmp_path, out):  # by one rename, and then into the working directory, which must not be replaced
        monkeypatch.chdir(folder)
        engine.train_batch(BATCHES[1])
        engine.export(out)
        assert_close(dict(reference.load(out).named_parameters()), support.weights(engine), 0)
        assert folder.samefile(".")

    (out / "README.md").write_text("mine")
    before = (out / "model.safetensors").read_bytes()
    engine.train_batch(BATCHES[1])
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="No space left"):
        patch.setitem(fault_hooks, "exporting", lambda: Path("/dev/full").write_bytes(b" "))
        engine.export(out)
    assert (out / "model.safetensors").read_bytes() == before and not list(out.glob(".out*"))
    engine.export(out)
    assert (out / "model.safetensors").read_bytes() != before and (out / "README.md").read_text() == "mine"

    (out / "generation_config.json").write_text('{"temperature": 0.5}')
    engine.export(out)
    assert "in place of the export's own: generation_config.json." in caplog.text
    assert (out / "generation_config.json").read_text() == '{"temperature": 0.5}'
    shutil.copyfile(theirs / "model.safetensors", out / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"not as Shoal wrote them: .*model\.safetensors"):
        engine.export(out)


def test_a_full_disk_on_one_worker_fails_the_save_on_all_and_keeps_the_last(saved, tmp_path):
    folder = saved()

    def save_twice():
        import resource
        import signal

        engine = build(folder, "fsdp:d2")
        engine.save(tmp_path / "saved")
        engine.train_batch(own_rows(engine, BATCHES[0]))
        if engine.data_parallel_rank == 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        with pytest.raises(CheckpointError, match="File too large"):
            engine.save(tmp_path / "saved")
        engine.load(tmp_path / "saved")
        return support.weights(engine)

    assert_close(on_workers(2, save_twice)[0], dict(reference.load(folder).named_parameters()), 0)
    assert [entry.name for entry in tmp_path.iterdir()] == ["saved"]


def test_a_large_export_is_in_several_files_under_the_models_own_names(saved, tmp_path, monkeypatch):
    from safetensors.torch import load_file

    engine = build(saved("mixtral"), "fsdp")
    engine.export(tmp_path)
    monkeypatch.setattr(export, "_FILE_BYTES", 10_000)
    engine.export(tmp_path)
    engine.destroy()
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 4
    exported = {name: weight for file in shards for name, weight in load_file(file).items()}
    assert_close(exported, load_file(f"{saved('mixtral')}/model.safetensors"), 0)
    assert_close(reference.load(tmp_path).state_dict(), reference.load(saved("mixtral")).state_dict(), 0)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=4), st.sampled_from([(), (1,), (5,)]), st.data())
def test_any_flat_range_of_fused_weights_is_rectangles_of_them(heights, width, data):
    wholes = [torch.rand(height + 2, *width) for height in heights]
    blocks = {str(index): Block(Region.all_of(str(index), whole.shape), whole) for index, whole in enumerate(wholes)}
    regions = [block.region.narrow(0, 1, height) for block, height in zip(blocks.values(), heights, strict=True)]
    fused = torch.cat([whole[1:-1] for whole in wholes]).flatten()
    begin, end = sorted(data.draw(st.integers(0, len(fused) + 3)) for _ in range(2))
    parts = [blocks[region.name].part(region).flatten() for region in flat_range(regions, begin, end)]
    assert torch.equal(torch.cat([torch.empty(0), *parts]), fused[begin:end])


def test_blocks_reach_any_other_layout_in_many_small_rounds():
    def reshard():
        pytest.MonkeyPatch().setattr(_exchange, "_ROUND_BYTES", 90)
        link = current_call().group()
        for seed, dtype in itertools.product(range(8), (torch.float32, torch.bfloat16)):
            torch.manual_seed(seed)
            values = torch.randn(torch.randint(1, 12, (2,)).tolist()).to(dtype)
            whole, (old, new, turn) = Block(Region.all_of("w", values.shape), values), torch.randint(2, (3,)).tolist()
            shard = link.rank % 2  # two workers hold the first
            mine, wanted = whole.region.chunk(old, shard, 2), whole.region.chunk(new, (link.rank + turn) % 3, 3)
            _exchange.exchange(link, {shard: [Block(mine, whole.part(mine))]}, [block := Block.empty(wanted, dtype)])
            assert torch.equal(block.tensor, whole.part(wanted))
        return seed

    assert on_workers(3, reshard) == [7] * 3
