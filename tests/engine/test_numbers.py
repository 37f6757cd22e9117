"""Both engines beside plain transformers, under every kind of layout."""

import pytest
import torch
from peft import PeftModel

from shoal._lm import load_model
from shoal.engine import FinetuneSpec, OptimizerConfig
from tests.engine import reference, support
from tests.engine.models import FAMILIES, tiny_model
from tests.engine.support import assert_close, build, on_workers, own_rows

BATCHES = [reference.make_batch(seed) for seed in range(3)]
LAYOUTS = [
    *("fsdp:d1", "fsdp:d2", "fsdp:t2", "fsdp:d2t2"),
    *("megatron:d1", "megatron:d2", "megatron:t2", "megatron:p2", "megatron:t2p2"),
]


def exercise(folder, allocation, out, **settings):
    engine = build(folder, allocation, **settings)
    found = {
        "scores": engine.forward_batch(BATCHES[0]),
        "gradients": support.gradients(engine, BATCHES[0]),
        "policy": support.gradients(engine, BATCHES[1], reference.policy_loss),
        "steps": [engine.train_batch(own_rows(engine, batch)) for batch in BATCHES],
        "later scores": engine.forward_batch(BATCHES[0]),
    }
    engine.export(out)
    engine.destroy()
    return found


def compare(ranks, model, out, *, name_of=lambda name: name):
    scores = reference.log_probabilities(model, BATCHES[0])
    for found in ranks:
        assert_close(found["scores"], scores)
    for key, batch, loss_fn in (("gradients", 0, reference.cross_entropy), ("policy", 1, reference.policy_loss)):
        reference.backward(model, BATCHES[batch], loss_fn)
        assert_close(ranks[0][key], {name_of(name): value for name, value in reference.gradients(model).items()})
    figures = reference.train(model, BATCHES)
    assert all(found["steps"] == ranks[0]["steps"] for found in ranks)
    assert [(step["loss"], step["grad_norm"]) for step in ranks[0]["steps"]] == [
        pytest.approx(step, rel=1e-5) for step in figures
    ]
    assert_close(ranks[-1]["later scores"], reference.log_probabilities(model, BATCHES[0]), 1e-4)
    trained = model.merge_and_unload() if isinstance(model, PeftModel) else model
    assert_close(reference.load(out).state_dict(), trained.state_dict())
    return figures


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("allocation", LAYOUTS)
def test_scores_gradients_and_three_clipped_steps_match_transformers(saved, tmp_path, allocation, family):
    folder = saved(family)
    ranks = on_workers(allocation, lambda: exercise(folder, allocation, tmp_path))
    figures = compare(ranks, reference.load(folder), tmp_path)
    assert all(norm > reference.MAX_NORM for _, norm in figures)
    exported = reference.load(tmp_path)
    assert (exported.lm_head.weight is exported.model.embed_tokens.weight) == (family == "llama")


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("allocation", "family", "overrides", "settings"),
    [
        ("fsdp:d4r2", "llama", {}, {"reshard_after_forward": False}),
        ("fsdp:d3", "qwen3", {}, {"activation_checkpointing": True}),
        ("fsdp:t2", "llama", {"attention_bias": True, "mlp_bias": True}, {"activation_checkpointing": True}),
        ("fsdp:t2", "phi3", {"rope_parameters": None}, {}),
        ("fsdp:t2", "mixtral", {}, {}),
        ("fsdp:d2", "mamba", {}, {}),
        ("megatron:d2p2", "qwen2", {"tie_word_embeddings": True, "rope_parameters": YARN}, {}),
        ("megatron:d2t2", "qwen3", {"vocab_size": 97, "num_attention_heads": 8, "num_key_value_heads": 4}, {}),
        (
            "megatron:p3",
            "llama",
            {"num_hidden_layers": 3, "rope_parameters": {"rope_type": "llama3", **LLAMA3}},
            {"activation_checkpointing": True},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_layouts_and_models_match_too(tmp_path, allocation, family, overrides, settings):
    tiny_model(family, **overrides).save_pretrained(folder := tmp_path / "model")
    ranks = on_workers(allocation, lambda: exercise(folder, allocation, tmp_path / "out", **settings))
    compare(ranks, reference.load(folder), tmp_path / "out")


@pytest.mark.parametrize("family", FAMILIES)
def test_fsdp_takes_any_family_as_stored_in_bfloat16(tmp_path, family):
    tiny_model(family).bfloat16().save_pretrained(folder := tmp_path / "model", max_shard_size="20KB")
    engine, model = build(folder, "fsdp"), reference.load(folder)
    assert_close(engine.forward_batch(BATCHES[0]), reference.log_probabilities(model, BATCHES[0]), 2e-5)
    reference.backward(model, BATCHES[0])
    assert_close(support.gradients(engine, BATCHES[0]), reference.gradients(model), 2e-5)
    engine.export(tmp_path / "out")
    engine.destroy()
    assert_close(reference.load(tmp_path / "out").state_dict(), model.state_dict(), 0)


@pytest.mark.parametrize(
    ("allocation", "family"), [("fsdp:d2t2", "qwen3"), ("fsdp:d1", "gpt2"), ("fsdp:d1", "mixtral")]
)
def test_lora_matches_peft(saved, tmp_path, allocation, family):
    folder = saved(family)
    ranks = on_workers(allocation, lambda: exercise(folder, allocation, tmp_path, lora_rank=4, seed=3))
    model = load_model(folder, device=torch.device("cpu"), dtype="float32", lora_rank=4, seed=3)
    compare(ranks, model, tmp_path, name_of=lambda name: name.removeprefix("base_model.model."))
    adapted = PeftModel.from_pretrained(reference.load(folder), tmp_path / "adapter")
    assert_close(reference.log_probabilities(adapted, BATCHES[0]), ranks[0]["later scores"])


@pytest.mark.parametrize("allocation", ["fsdp:d2", "megatron:d2"])
def test_bfloat16_keeps_float32_masters(saved, allocation):
    folder, tiny = saved(), OptimizerConfig(1e-6)

    def train():
        engine = build(folder, allocation, dtype="bfloat16", optimizer=tiny)
        before, scores = support.weights(engine), engine.forward_batch(BATCHES[0])
        gradients = support.gradients(engine, BATCHES[0])
        engine.train_batch(own_rows(engine, BATCHES[0]))
        return before, scores, gradients, support.weights(engine)

    (before, scores, gradients, after), model = on_workers(allocation, train)[0], reference.load(folder)
    assert_close(before, dict(model.named_parameters()), 0)
    error = (torch.cat(scores) - torch.cat(reference.log_probabilities(model, BATCHES[0]))).abs().max()
    assert 1e-4 < error < 0.1
    reference.backward(model, BATCHES[0])
    for name, exact in reference.gradients(model).items():
        assert (gradients[name] - exact).norm() < 0.05 * exact.norm()
        assert 0.5e-6 < (after[name] - before[name]).abs().median() < 1.5e-6  # far below what bfloat16 could hold


@pytest.mark.parametrize("allocation", ["fsdp", "megatron"])
def test_the_schedule_follows_the_runs_length_and_bad_steps_are_skipped(saved, allocation):
    settings = {**vars(support.OPTIMIZER), "schedule": "linear", "warmup_steps": 1}
    engine = support.new_engine(saved(), allocation, optimizer=OptimizerConfig(**settings))
    engine.initialize(addr=None, ft_spec=FinetuneSpec(total_train_epochs=1, dataset_size=33, train_batch_size=7))
    steps = [
        engine.train_batch(BATCHES[0]),
        engine.train_batch({"input_ids": []}),
        engine.train_batch(BATCHES[0], lambda logprobs, rows: (sum(map(torch.sum, logprobs)) * torch.inf, 1)),
        engine.train_batch(BATCHES[1]),
    ]
    assert [step["skipped"] for step in steps] == [False, True, True, False]
    assert [step["lr"] / reference.LR for step in steps] == pytest.approx([0.5, 1, 0.75, 0.5])
    reference.train(model := reference.load(saved()), BATCHES[:2], [reference.LR / 2] * 2)
    assert_close(support.weights(engine), dict(model.named_parameters()))
    engine.destroy()
