"""The matrix products that go to oneDNN equal those in float64."""

import itertools

import pytest
import torch

from shoal._lm import cpu_matmul

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")

LAYOUTS = {
    "rows": lambda *shape: torch.randn(shape),
    "columns": lambda *shape: torch.randn(shape[::-1]).T,
    "sliced": lambda rows, columns: torch.randn(rows + 1, 2 * columns)[1:, ::2],
    "expanded": lambda rows, columns: torch.randn(1, columns).expand(rows, columns),
}


@pytest.fixture
def products(monkeypatch):
    """The shapes of the products that went to oneDNN."""
    seen, product, library = [], cpu_matmul._product, cpu_matmul.use_onednn()  # noqa: SLF001
    monkeypatch.setattr(cpu_matmul, "_product", lambda left, right: seen.append(left.shape) or product(left, right))
    monkeypatch.setattr(cpu_matmul, "_BLOCK_ELEMENTS", 1)
    torch.manual_seed(0)
    yield seen
    library._destroy()  # noqa: SLF001


@pytest.mark.parametrize(("rows", "is_large"), [(3, False), (301, True)])
def test_every_layout_gives_the_plain_product(products, rows, is_large):
    for one, other in itertools.product(LAYOUTS.values(), repeat=2):
        left, right, addend = one(rows, 130), other(130, 257), torch.randn(rows, 257)
        exact = left.double() @ right.double()
        for found, wanted in [
            (left @ right, exact),
            (torch.mm(left, right, out=torch.empty(rows, 257)), exact),
            (torch.mm(left, right, out=torch.empty(0)), exact),
            (torch.addmm(addend[0], left, right, out=torch.empty(rows, 257)), addend[0] + exact),
            (torch.addmm(addend[0], left, right), addend[0] + exact),
            (torch.addmm(addend, left, right, beta=0.5, alpha=2), addend / 2 + 2 * exact),
            (addend.clone().addmm_(left, right, alpha=-1), addend - exact),
            (torch.full_like(addend, torch.nan).addmm_(left, right, beta=0), exact),
        ]:
            torch.testing.assert_close(found, wanted.float(), rtol=0, atol=2e-4)
    assert bool(products) == is_large


def test_a_layer_has_the_plain_gradients_and_a_wrong_shape_the_plain_error(products):
    layer, inputs, found = torch.nn.Linear(130, 257), torch.randn(2, 150, 130, requires_grad=True), []
    for dtype in (torch.float32, torch.float64):
        loss = layer.to(dtype)(inputs.to(dtype)).square().mean()
        found.append([one.float() for one in torch.autograd.grad(loss, [inputs, *layer.parameters()])])
    torch.testing.assert_close(*found)
    assert len(products) == 3
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        torch.randn(300, 300) @ torch.randn(301, 300)
