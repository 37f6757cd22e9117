"""Which attention kernel runs: never cuDNN's, and never the one whose memory is quadratic."""

import contextlib

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from shoal._lm._forward import attention_kernels as kernels
from shoal._lm.decoding import Decoders
from shoal._lm.loss import TargetLoss
from shoal._lm.packing import pack
from tests.engine.models import VOCABULARY, tiny_model
from tests.engine.test_lm_loss import assert_matches_plain, make_rows

CUDA = torch.device("cuda")
FAMILIES = ["llama", "gemma3_text", "lfm2"]  # all have grouped queries; one has a window, and one cannot be packed


@pytest.fixture
def calls(monkeypatch):
    """For each call of torch's attention: its queries, its keys, and whether cuDNN was allowed."""
    seen, attend = [], functional.scaled_dot_product_attention

    def watched(query, key, *args, **options):
        seen.append((query, key, torch.backends.cuda.cudnn_sdp_enabled()))
        return attend(query, key, *args, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    return seen


def train(model, rows, dtype="float32", watch=None):
    criterion, batch = TargetLoss(model, dtype), pack(rows).to(model.device)
    with watch or contextlib.nullcontext():
        criterion(model, batch)[0].backward()


def sample(model, dtype="float32", watch=None):
    decoder = Decoders(model).make(2, 16, 2)
    autocast = torch.autocast(model.device.type, torch.bfloat16, enabled=dtype == "bfloat16")
    with torch.no_grad(), autocast, watch or contextlib.nullcontext():
        decoder.start([([4, 5, 6], 2)])
        for _ in range(3):
            decoder.advance([7, 8])


@pytest.mark.parametrize("family", FAMILIES)
def test_cudnn_is_off_during_each_call_and_as_it_was_afterwards(family, calls):
    model = tiny_model(family)
    sample(model)
    model.activation_checkpointing_enable({"use_reentrant": False})
    for rows in (make_rows(), make_rows([11])):
        train(model.train(), rows)
    assert calls and not any(allowed for *_, allowed in calls)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_card_without_flash_attention_gets_float32_and_keys_for_each_head(family, dtype, calls, monkeypatch):
    """The memory-efficient kernel takes nothing else on a T4 or a V100. Here the CPU plays such a card."""
    model, batch = tiny_model(family), pack(make_rows())
    criterion = TargetLoss(model, dtype)

    def loss_and_gradient():
        loss = criterion(model, batch)[0]
        return loss, torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]

    expected = loss_and_gradient()
    calls.clear()
    monkeypatch.setattr("shoal._lm._forward.packed_attention.LONGEST_ROW", 0)  # which only a CPU has
    monkeypatch.setattr(kernels, "_needs_efficient_kernel", lambda *_: True)
    monkeypatch.setattr(kernels, "has_bfloat16", lambda _: False)
    for found, wanted in zip(loss_and_gradient(), expected, strict=True):
        assert (found - wanted).norm() <= (1e-5 if dtype == "float32" else 5e-2) * wanted.norm()
    assert {(query.dtype, key.dtype, key.shape[1]) for query, key, _ in calls} == {(torch.float32, torch.float32, 4)}


class Kernels(TorchDispatchMode):
    """Records the kinds of attention kernel that run."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), options=None):
        marks = {
            "cudnn": "cudnn",
            "efficient": "efficient",
            "flash": "flash",
            "varlen": "flash",
            "safe_softmax": "math",
        }
        self.seen.update(kind for mark, kind in marks.items() if mark in str(function))
        return function(*args, **options or {})


@pytest.fixture(params=["float32", "bfloat16", "emulated"])
def dtype(request, monkeypatch):
    """In the last case, the card is taken for one that has no bfloat16."""
    if request.param == "emulated":
        monkeypatch.setattr(kernels, "has_bfloat16", lambda _: False)
    return "float32" if request.param == "float32" else "bfloat16"


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_that_a_gpu_runs(family, dtype):
    model = tiny_model(family, head_dim=64).to(CUDA)
    has_flash = dtype == "bfloat16" and kernels.has_bfloat16(CUDA)
    for rows in (make_rows(prefix=0), make_rows([23])):
        train(model, rows, dtype, watch := Kernels())
        assert watch.seen - {"efficient"} == ({"flash"} if has_flash else set()) and watch.seen
    sample(model, dtype, watch := Kernels())
    assert watch.seen and "cudnn" not in watch.seen
    assert_matches_plain(tiny_model(family).to(CUDA), make_rows(), dtype, CUDA)


@pytest.mark.gpu
def test_a_gpus_memory_follows_the_length_of_a_row_and_not_its_square(dtype):
    model = tiny_model(head_dim=64, max_position_embeddings=2048).to(CUDA)

    def peak(length):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        train(model, [(np.arange(length) % VOCABULARY, np.arange(length) > 0)], dtype)
        return torch.cuda.max_memory_allocated() - before

    peak(8)  # makes the gradients, and the libraries' workspaces
    assert peak(2048) < 5 * peak(512)
