"""What is refused, and that the engine is still good afterwards."""

import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shoal._lm._forward import RowLayout
from shoal.engine import (
    FinetuneSpec,
    FSDPEngine,
    MegatronEngine,
    ModelAllocation,
    OptimizerConfig,
    ParallelStrategy,
    TrainEngineConfig,
)
from shoal.errors import ConfigError, DataError, UsageError
from shoal.train import get_context
from tests.engine import reference, support
from tests.engine.support import assert_close, build, new_engine, on_workers

BATCH = reference.make_batch(0)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 9), st.permutations("dpt"))
def test_an_allocation_reads_in_any_order_and_prints_as_it_reads(d, p, t, order):
    sizes = {"d": d, "p": p, "t": t}
    allocation = ModelAllocation.from_str("megatron:" + "".join(f"{letter}{sizes[letter]}" for letter in order))
    assert allocation == ModelAllocation("megatron", ParallelStrategy(d, p, t))
    assert allocation.parallel.world_size == d * p * t and ModelAllocation.from_str(str(allocation)) == allocation


@given(st.text() | st.from_regex(r"(fsdp|megatron):[dptrx0-9 -]{0,12}", fullmatch=True))
def test_any_text_is_an_allocation_or_a_clear_error(text):
    try:
        assert ModelAllocation.from_str(text).parallel.world_size >= 1
    except ConfigError as error:
        assert 20 < len(str(error)) < 400


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("d2", "not an allocation.*fsdp:d4t2"),
        ("fsdp:", "not an allocation"),
        ("fsdp:d2,t2", "not an allocation"),
        ("fsdp:" + "d1" * 10**6, "not an allocation"),
        (None, "not an allocation"),
        ("deepspeed:d2", "no engine"),
        ("fsdp:d2d2", "d, twice"),
        ("fsdp:c2", "no size"),
        ("fsdp:d0", "1 or more"),
        ("fsdp:d9999999", "limit"),
        ("fsdp:d2p2t2", "Use fsdp:d4t2"),
        ("fsdp:d6r4", "r1, r2, r3 or r6"),
        ("megatron:d2r2", "Leave r out"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_malformed_allocation_says_what_would_work(text, words):
    with pytest.raises(ConfigError, match=words):
        ModelAllocation.from_str(text)


@pytest.mark.parametrize(
    ("allocation", "family", "overrides", "words"),
    [
        ("fsdp:t4", "llama", {}, "t4 does not divide .* 4 attention heads and 2 key-value heads. Use t1 or t2"),
        ("fsdp:t2", "llama", {"intermediate_size": 47}, "features in a layer. Use t1"),
        ("fsdp:t2", "gpt2", {}, "no tensor-parallel plan for gpt2.*Use fsdp:d2"),
        ("fsdp:d2", "llama", {}, "takes 2 processes, and WORLD_SIZE is 1.*use fsdp:d1"),
        ("megatron:t3", "qwen3", {}, "t3 does not divide.*Use t1 or t2"),
        ("megatron:p3", "qwen3", {}, "p3 does not divide the model's 2 layers. Use p1 or p2"),
        ("megatron", "gpt2", {}, "this is a gpt2 model. Use the FSDP engine"),
        ("megatron", "llama", {"mlp_bias": True}, "has mlp_bias"),
        ("megatron", "qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding windows"),
        ("fsdp", "roberta", {"is_decoder": False}, "path .* is an encoder"),
    ],
)
def test_a_model_that_does_not_suit_is_refused_before_its_weights(
    saved, tmp_path, allocation, family, overrides, words
):
    shutil.copy(f"{saved(family, **overrides)}/config.json", tmp_path)
    with pytest.raises(ConfigError, match=words):
        new_engine(tmp_path, allocation).initialize()
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: TrainEngineConfig(None), "path must be"),
        (lambda: TrainEngineConfig("m", dtype="float16"), "one of 'auto', 'float32', 'bfloat16'"),
        (lambda: TrainEngineConfig("m", optimizer={"lr": 1}), "OptimizerConfig"),
        (lambda: TrainEngineConfig("m", lora_alpha=2), "needs lora_rank"),
        (lambda: OptimizerConfig(lr=float("nan")), "lr must be"),
        (lambda: OptimizerConfig(betas=(0.9, 1)), "under 1"),
        (lambda: FinetuneSpec(1, 0, 8), "dataset_size"),
        (lambda: FSDPEngine("model"), r"TrainEngineConfig\(path"),
        (lambda: FSDPEngine(TrainEngineConfig("m", device="cpu", memory_saver=True)), "needs a GPU"),
        (lambda: FSDPEngine(TrainEngineConfig("./nowhere")).initialize(), "path ./nowhere does not exist"),
        (lambda: FSDPEngine(TrainEngineConfig("m")).initialize(FinetuneSpec(1, 1, 1)), "ft_spec="),
        (lambda: FSDPEngine(TrainEngineConfig("m", backend="megatron:p2")).initialize(), "no pipeline"),
    ],
)
def test_bad_settings_are_named(make, words):
    with pytest.raises(ConfigError, match=words):
        make()


def test_a_missing_extra_is_named(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron", None)
    with pytest.raises(ConfigError, match=r"shoal\[megatron\]"):
        new_engine(saved(), "megatron").initialize()


def failing_in_the_first_layers_backward(join):
    outputs = []

    def fail(_):
        raise torch.OutOfMemoryError

    def joined(layout, rows):
        outputs.append(join(layout, rows))
        outputs[0].register_hook(fail)
        return outputs[-1]

    return joined


@pytest.mark.parametrize("kind", [FSDPEngine, MegatronEngine])
def test_bad_batches_and_calls_out_of_order_leave_the_engine_good(saved, kind):
    engine = kind(TrainEngineConfig(saved(), device="cpu", optimizer=support.OPTIMIZER, micro_batch_tokens=32))
    with pytest.raises(UsageError, match="initialize first"):
        engine.train_batch(BATCH)
    engine.initialize()
    for batch, words in [
        ([[1, 2]], "no input_ids"),
        ({"input_ids": torch.tensor([1, 2])}, "Row 0 of input_ids must be a sequence"),
        ({"input_ids": [[1, 2], []]}, "Row 1 of input_ids is empty"),
        ({"input_ids": [[1.0, 2.0]]}, "whole numbers"),
        ({"input_ids": [[1, -100]]}, "the id -100.*0 to 95"),
        ({"input_ids": [[1] * 513]}, "513 tokens.*512 positions"),
        ({"input_ids": [[1, 2]], "loss_mask": [[1]]}, "2 tokens and 1 entries"),
        ({"input_ids": [[1, 2]], "loss_mask": [[1, 0.5]]}, "other than 0 and 1"),
        ({"input_ids": [[1, 2]], "loss_mask": []}, "1 rows of input_ids and 0 of loss_mask"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1, 0]]}, "padded"),
        ({"input_ids": [[1, 2]], "note": "text"}, "an entry for each row"),
    ]:
        with pytest.raises(DataError, match=words):
            engine.train_batch(batch)
    calls = iter([reference.cross_entropy, lambda logprobs, rows: logprobs[0].mean()])
    with pytest.raises(UsageError, match="summed_loss, weight"):  # in the second micro-batch
        engine.train_batch(BATCH, lambda logprobs, rows: next(calls)(logprobs, rows))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr("shoal._lm._forward.packed_attention.LONGEST_ROW", 0)  # so that each row is attended by itself
        patch.setattr(RowLayout, "join", failing_in_the_first_layers_backward(RowLayout.join))
        engine.train_batch(BATCH)
    with pytest.raises(UsageError, match="no gradients"):
        engine.apply_gradients()
    engine.compute_gradients(reference.make_batch(1))
    with pytest.raises(UsageError, match="are waiting"):
        engine.compute_gradients(BATCH)
    engine.discard_gradients()

    assert [len(row) for row in engine.forward_batch({"input_ids": torch.ones(2, 1, dtype=torch.int32)})] == [0, 0]
    engine.train_batch({**BATCH, "input_ids": torch.nested.nested_tensor(BATCH["input_ids"], layout=torch.jagged)})
    reference.train(model := reference.load(saved()), [BATCH])
    assert_close(support.weights(engine), dict(model.named_parameters()))
    engine.destroy()


def test_one_workers_bad_rows_fail_on_all_and_hang_none(saved, tmp_path):
    folder = saved()

    def train():
        engine, rank, texts = build(folder, "fsdp:t2"), get_context().get_world_rank(), []
        for rows in ([[1, 2 + 500 * rank]], [[1, 2 + rank]]):
            with pytest.raises(DataError) as caught:
                engine.train_batch({"input_ids": rows})
            texts.append(str(caught.value))
        with pytest.raises(UsageError, match="different calls"):
            engine.forward_batch(BATCH) if rank else engine.save(tmp_path / "saved")
        return *texts, engine.train_batch(BATCH)["loss"]

    (stray, different, loss), _ = on_workers(2, train)
    assert stray.startswith("On rank 1: Row 0 of input_ids has the id 502") and "data_parallel_rank" in different
    assert loss == pytest.approx(reference.backward(reference.load(folder), BATCH))


def test_configs_import_without_torch():
    code = "import sys, shoal.engine as e; e.TrainEngineConfig('m'); e.get_tms_env_vars()\n"
    code += "sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
