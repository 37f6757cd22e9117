"""The packed loss and its gradients, against plain transformers on one row at a time."""

import copy
from collections import Counter
from functools import partial
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional

from shoal._lm._forward import chunked_head as head
from shoal._lm._forward import packed_attention as attention
from shoal._lm._forward import recompute_elementwise
from shoal._lm._model import load_model
from shoal._lm.loss import TargetLoss
from shoal._lm.packing import PackedRows, pack
from tests.engine.models import FAMILIES, VOCABULARY, save_tiny_model, tiny_model

CPU = torch.device("cpu")
ROW_AT_A_TIME = {"bloom", "mamba", "lfm2", "roberta"}


def make_rows(lengths=(19, 9, 24, 12), prefix=3):
    rng = np.random.default_rng(0)
    shared = rng.integers(3, VOCABULARY, prefix)
    rows = []
    for length in lengths:
        targets = rng.random(length) < 0.6
        targets[: prefix + 1], targets[-1] = False, True
        rows.append((np.concatenate([shared, rng.integers(3, VOCABULARY, length - prefix)]), targets))
    return rows


def plain_loss(model, rows, device=CPU):
    total = 0
    for row in rows:
        ids, targets = (torch.from_numpy(array).to(device) for array in row)
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
        total += functional.cross_entropy(logits[targets[1:]], ids[1:][targets[1:]], reduction="sum")
    return total


def gradients(model, loss):
    model.zero_grad()
    (loss / 3).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_matches_plain(model, rows, dtype="float32", device=CPU):
    tolerance = 1e-4 if dtype == "float32" else 5e-2
    plain = copy.deepcopy(model)
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype == "bfloat16"):
        expected = plain_loss(plain, rows, device)
    criterion = TargetLoss(model, dtype)
    batch = PackedRows(*(v.to(device) if isinstance(v, torch.Tensor) else v for v in pack(rows)))

    loss, count = criterion(model, batch)

    assert count == sum(targets.sum() for _, targets in rows)
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    found, wanted = gradients(model, loss), gradients(plain, expected)
    assert found.keys() == wanted.keys()
    for name, grad in wanted.items():
        assert (found[name] - grad).norm() <= tolerance * (grad.norm() + 0.1), name
    return criterion


def load_with_lora(directory, family, device=CPU, dtype="float32"):
    name = save_tiny_model(directory, family)
    model = load_model(name, device=device, dtype=dtype, lora_rank=2, activation_checkpointing=True)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        # It starts at zero, which would hide the gradient of the other half.
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return model


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(head, "_CHUNK_ELEMENTS", {"cpu": 0})
    monkeypatch.setattr(head, "_MIN_CHUNK_TOKENS", 8)


@pytest.mark.parametrize("family", FAMILIES)
def test_full_fine_tuning(family):
    shortcuts = assert_matches_plain(tiny_model(family), make_rows()).shortcuts

    assert shortcuts.transform is not None
    assert (shortcuts.pack_limit == 0) == (family in ROW_AT_A_TIME)


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_with_activation_checkpointing(family, tmp_path):
    shortcuts = assert_matches_plain(load_with_lora(tmp_path, family), make_rows()).shortcuts

    assert (shortcuts.pack_limit == 0) == (family in ROW_AT_A_TIME)


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi", "bloom"])
def test_bfloat16(family, tmp_path):
    assert_matches_plain(tiny_model(family), make_rows(), "bfloat16")
    lora = load_with_lora(tmp_path, family, dtype="bfloat16")
    shortcuts = assert_matches_plain(lora, make_rows(), "bfloat16").shortcuts

    assert (shortcuts.pack_limit == 0) == (family in ROW_AT_A_TIME)


@pytest.mark.parametrize("rows", [make_rows(prefix=0), make_rows([11]), make_rows([9]) * 3])
def test_other_layouts(rows):
    assert_matches_plain(tiny_model("mistral"), rows)


def test_attention_that_depends_on_the_index_in_the_sequence():
    assert_matches_plain(tiny_model("llama4_text", floor_scale=32, attn_scale=2.0), make_rows())


def test_an_unknown_logit_transform_is_left_to_the_model():
    model = tiny_model()

    def distort(_, __, output):
        output.logits = output.logits.sin()

    model.register_forward_hook(distort)

    assert assert_matches_plain(model, make_rows()).shortcuts.transform is None


def test_an_unknown_leak_between_tokens_is_found():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))

    assert assert_matches_plain(model, make_rows()).shortcuts.pack_limit == 0


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_rows_without_targets(family):
    model = tiny_model(family)
    empty = (np.arange(5), np.zeros(5, dtype=bool))
    assert_matches_plain(model, [empty, *make_rows()])

    loss, count = TargetLoss(model)(model, pack([empty]))

    assert (loss.item(), count) == (0, 0)
    assert not any(grad.any() for grad in gradients(model, loss).values())


def test_evaluation_gives_the_same_loss():
    model = tiny_model("gemma2")
    criterion, batch = TargetLoss(model), pack(make_rows())
    with torch.no_grad():
        evaluated, _ = criterion(model.eval(), batch)

    assert evaluated.item() == pytest.approx(criterion(model.train(), batch)[0].item())


@pytest.mark.parametrize("family", ["mistral", "gemma2", "opt"])
def test_construction_leaves_no_trace(family):
    model = tiny_model(family, attention_dropout=0.5)
    ids = torch.arange(3, 23)[None]
    generate = {"max_new_tokens": 4, "do_sample": False, "attention_mask": ids > 4}
    before = model.eval().generate(ids, **generate)
    model.train()
    state = torch.get_rng_state()

    TargetLoss(model)

    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in model.modules())
    assert torch.equal(model.eval().generate(ids, **generate), before)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_each_gradient_is_accumulated_once(family, tmp_path):
    name = save_tiny_model(tmp_path, family)
    model = load_model(name, device=CPU, dtype="float32", activation_checkpointing=True)
    calls = Counter()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: calls.update([p]))

    TargetLoss(model)(model, pack(make_rows()))[0].backward()

    assert calls == Counter(model.parameters())


@pytest.mark.parametrize("chunk_tokens", [5, 1000])
def test_log_probabilities_compute_all_chunks_but_the_last_twice(monkeypatch, chunk_tokens):
    monkeypatch.setattr(head, "_CHUNK_ELEMENTS", {"cpu": 0})
    monkeypatch.setattr(head, "_MIN_CHUNK_TOKENS", chunk_tokens)
    hidden, weight, bias = inputs = [torch.randn(size, requires_grad=True) for size in [(12, 8), (20, 8), (20,)]]
    labels, upstream = torch.arange(12), torch.randn(12)
    plain = -functional.cross_entropy(functional.linear(hidden, weight, bias), labels, reduction="none")
    wanted = torch.autograd.grad(plain, inputs, upstream)

    with mock.patch.object(functional, "linear", wraps=functional.linear) as linear:
        scores = head.Head(weight, bias, head.LogitTransform(), torch.float32).score(hidden, labels, summed=False)
        torch.testing.assert_close(torch.autograd.grad(scores, inputs, upstream, retain_graph=True), wanted)

    assert linear.call_count == (5 if chunk_tokens == 5 else 1)
    torch.testing.assert_close(torch.autograd.grad(scores, inputs, upstream), wanted)


def test_a_checkpointed_layer_that_ends_in_a_product(tmp_path):
    model = load_model(save_tiny_model(tmp_path), device=CPU, dtype="float32", activation_checkpointing=True)
    layer = model.model.layers[-1]
    checkpoint = layer._gradient_checkpointing_func  # noqa: SLF001
    layer._gradient_checkpointing_func = lambda run, *args: checkpoint(lambda x: run(x) * x, *args)  # noqa: SLF001
    criterion = TargetLoss(model)

    assert gradients(model, criterion(model, pack(make_rows()))[0])


def test_no_tensor_is_quadratic_in_the_pack_or_holds_every_logit():
    model = tiny_model("gemma2", vocab_size=200)
    criterion, batch = TargetLoss(model), pack(make_rows([20] * 12))

    with torch.profiler.profile(record_shapes=True) as profile:
        criterion(model, batch)[0].backward()

    largest = max(np.prod(shape) for e in profile.events() for shape in e.input_shapes)
    assert largest <= len(batch.input_ids) * model.config.intermediate_size


def test_recomputation_saves_memory_and_changes_no_bit():
    model, rows = tiny_model(), make_rows([200])

    def run(context):
        with torch.profiler.profile(profile_memory=True) as profile, context:
            loss = plain_loss(model, rows)
        return sum(e.self_cpu_memory_usage for e in profile.events()), gradients(model, loss)

    held, expected = run(torch.enable_grad())
    lean, found = run(recompute_elementwise())

    assert lean < 0.75 * held
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("family", "calls"), [("llama", 2), ("granite", 2), ("gemma3_text", 1)])
def test_the_arguments_given_to_the_flash_kernel(family, calls, monkeypatch):
    """Stands in for the CUDA kernel. Layers whose window is shorter than a row must not reach it."""
    lengths = []

    def varlen_attn(q, k, v, bounds, key_bounds, longest, longest_key, *, scale, window_size):
        assert window_size == (-1, 0)
        assert bounds.dtype == torch.int32
        assert torch.equal(bounds, key_bounds)
        assert longest == longest_key == bounds.diff().max()
        lengths.append(longest)
        rows = ([x[a:b].transpose(0, 1) for x in (q, k, v)] for a, b in pairwise(bounds.tolist()))
        outputs = [functional.scaled_dot_product_attention(*r, is_causal=True, scale=scale) for r in rows]
        return torch.cat(outputs, 1).transpose(0, 1)

    monkeypatch.setattr(attention, "varlen_attn", varlen_attn)
    monkeypatch.setattr(attention, "has_flash_kernel", lambda *_: torch.is_autocast_enabled("cpu"))

    assert_matches_plain(tiny_model(family), make_rows(), "bfloat16")
    assert len(lengths) == calls


def test_a_model_stored_in_bfloat16_still_packs_where_autocast_defaults_to_float16(monkeypatch):
    """As on CUDA. Probes run outside autocast."""

    def flash_attention(query, key, value, layout, scale):
        rows = zip(*map(layout.split, (query, key, value)), strict=True)
        attend = partial(functional.scaled_dot_product_attention, is_causal=True, scale=scale, enable_gqa=True)
        return layout.join([attend(*row).transpose(1, 2) for row in rows])

    monkeypatch.setattr(attention, "flash_attention", flash_attention)
    monkeypatch.setattr(attention, "has_flash_kernel", lambda *_: True)
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda _: torch.float16)
    assert TargetLoss(tiny_model().bfloat16()).shortcuts.pack_limit


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "granite", "gemma2", "gemma3_text", "gpt2", "bloom"])
def test_on_a_gpu(family, dtype, tmp_path):
    device = torch.device("cuda")
    for model in tiny_model(family).to(device), load_with_lora(tmp_path, family, device, dtype):
        shortcuts = assert_matches_plain(model, make_rows(), dtype, device).shortcuts
        assert (shortcuts.pack_limit == 0) == (family in ROW_AT_A_TIME)
