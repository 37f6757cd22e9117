"""`--compile`: the same loss and gradients, from one compilation."""

import copy
import shutil
import sys

import pytest
import torch
from torch._dynamo.utils import counters

from shoal._lm import TargetLoss, load_model, pack
from shoal.errors import ConfigError
from tests.engine.models import FAMILIES, save_tiny_model, tiny_model
from tests.engine.test_lm_loss import CPU, gradients, make_rows, plain_loss

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")
NOTHING_TO_FUSE = {"opt", "roberta"}


@pytest.fixture(autouse=True)
def undone():
    """Compiling changes transformers' modules, which this process's other tests need as they were."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    torch.compiler.reset()
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.models.") and (rotary := vars(module).get("apply_rotary_pos_emb")):
            module.apply_rotary_pos_emb = getattr(rotary, "_function", rotary)


def assert_one_compilation_matches_plain(model, lengths, dtype="float32"):
    plain, cases = copy.deepcopy(model), []
    for rows in map(make_rows, lengths):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = plain_loss(plain, rows)
        cases.append((rows, loss.item(), gradients(plain, loss)))
    criterion, state, before = TargetLoss(model, dtype, recompute=False), torch.get_rng_state(), graphs()
    torch.set_num_threads(1)

    criterion.compile(model)

    assert (compiled := graphs()) > before
    assert torch.equal(torch.get_rng_state(), state) and all(one.grad is None for one in model.parameters())
    tolerance = 1e-4 if dtype == "float32" else 5e-2
    for number, (rows, expected, wanted) in enumerate(cases):
        torch.set_num_threads(1 + number % 3)  # as after a resize
        with torch.no_grad():
            assert criterion(model, pack(rows))[0].item() == pytest.approx(expected, rel=tolerance / 10)
        loss, _ = criterion(model, pack(rows))
        assert loss.item() == pytest.approx(expected, rel=tolerance / 10)
        found = gradients(model, loss)
        assert found.keys() == wanted.keys()
        assert all((found[name] - grad).norm() <= tolerance * (grad.norm() + 0.1) for name, grad in wanted.items())
    assert graphs() == compiled


def graphs():
    return counters["stats"]["unique_graphs"]


def test_no_length_and_no_number_of_threads_compiles_again_and_the_model_stays_a_plain_one():
    model, rows = tiny_model(), make_rows()
    assert_one_compilation_matches_plain(model, [(19, 9, 24), (9,), (33,), (49,), (400,) * 10, (5,)])

    with torch.autocast("cpu", torch.bfloat16):
        assert model.model.layers[0].mlp(torch.ones(1, 9, 32, requires_grad=True)).dtype == torch.bfloat16
    twin, expected = copy.deepcopy(model), torch.no_grad()(plain_loss)(model, rows)
    model.model.layers[0].mlp.up_proj.weight.detach().mul_(3)
    assert plain_loss(twin, rows).item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - NOTHING_TO_FUSE))
def test_every_family(family):
    assert_one_compilation_matches_plain(tiny_model(family), [(15, 9, 12), (7,), (33, 20)])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "quantize"), [("float32", False), ("bfloat16", False), ("float32", True)])
def test_lora_with_activation_checkpointing(tmp_path, dtype, quantize):
    name = save_tiny_model(tmp_path, hidden_size=64, intermediate_size=128, head_dim=16)
    model = load_model(name, device=CPU, dtype=dtype, lora_rank=2, quantize=quantize, activation_checkpointing=True)
    assert_one_compilation_matches_plain(model, [(15, 9, 12), (7,)], dtype)


@pytest.mark.parametrize("family", sorted(NOTHING_TO_FUSE))
def test_a_model_with_nothing_to_fuse_is_refused(family):
    with pytest.raises(ConfigError, match="nothing to fuse"):
        TargetLoss(model := tiny_model(family)).compile(model)


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", (str(tmp_path / "g++"),))
    with pytest.raises(ConfigError, match=r"has a C\+\+ compiler"):
        TargetLoss(model := tiny_model()).compile(model)
