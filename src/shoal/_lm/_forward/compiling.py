"""Compiles the parts of a model that run many small operations: its norms, its MLPs and its rotary embedding.

These are the same code in every layer, and see the tokens only as one dimension. So each is compiled once, in seconds,
for all layers and lengths. Attention stays as it is, since its work depends on where each pack's rows lie.
"""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor, nn

from shoal._lm._model import text_decoder

_PART = re.compile(r"(Norm|MLP)$")
_ROTARY = "apply_rotary_pos_emb"


def compile_parts(model: Any) -> int:
    """Returns how many parts it found. Call it only in Shoal's own workers, since it changes the whole process.

    They are compiled at their first call that takes gradients.
    """
    # As `recompute_elementwise` does, keep an MLP's activation and product out of memory.
    torch._functorch.config.aggressive_recomputation = True  # noqa: SLF001
    decoder = text_decoder(model)
    parts = list(_parts(decoder))
    for part in parts:
        vars(part)["forward"] = _Compiled(part.forward)
    sources = {sys.modules[type(one).__module__] for one in decoder.modules()}
    rotating = [source for source in sources if hasattr(source, _ROTARY)]
    for source in rotating:
        if not isinstance(function := getattr(source, _ROTARY), _Compiled):
            setattr(source, _ROTARY, _Compiled(function))
    return len(parts) + len(rotating)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """torch's own norms are one kernel already. An MLP that routes among experts has shapes that depend on the data."""
    is_dense = not any(re.search("Expert|Router|Gating", type(one).__name__) for one in module.modules())
    if _PART.search(type(module).__name__) and not type(module).__module__.startswith("torch.") and is_dense:
        yield module
    else:
        for child in module.children():
            yield from _parts(child)


class _Compiled:
    """Evaluation and sampling call the function as it is, so that they need no compilations of their own."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: Callable[..., Any] | None = None
        self._autocast: object = None  # as it was compiled under

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model must not call code that was compiled for the original's weights."""
        return _Compiled, (self._function,)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._function(*args, **options)
        autocast = [torch.is_autocast_enabled(one) and torch.get_autocast_dtype(one) for one in ("cpu", "cuda")]
        if self._compiled is None:
            self._compiled, self._autocast = _compile(self._function), autocast
        elif autocast != self._autocast:
            return self._function(*args, **options)
        for tensor in args:
            if isinstance(tensor, Tensor):
                torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.ndim - 1)))  # noqa: SLF001
        return self._compiled(*args, **options)


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    options: dict[str, Any] = {
        # A resize changes a worker's number of threads. torch checks that together with autocast and the grad mode, so
        # this leaves all three to `_Compiled`.
        "guard_filter_fn": _without_global_state,
        "cpp.dynamic_threads": True,
        "compile_threads": 1,  # A pool of compilers would outlive its few jobs, and keep its memory.
    }
    return torch.compile(function, options=options)


def _without_global_state(guards: Sequence[Any]) -> list[bool]:
    return [guard.guard_type != "GLOBAL_STATE" for guard in guards]
