"""A Hugging Face model without its weights, and a way to stream those into shards.

transformers does the reading, so every family's renamed, fused and legacy weights come out right. A hook of torch's
catches each weight as it is put into the model, and keeps it from staying there.
"""

import copy
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from transformers import PreTrainedModel

from shoal._lm import Scope, adapt_model, export_model, files_to_load, named_parameters, read_model
from shoal._step import WEIGHTS, Block, HeapWatch, Region, by_name, environment_variable
from shoal.engine._config import TrainEngineConfig

Gather = Callable[[Sequence[str]], Mapping[str, Tensor]]


class Pretrained:
    """What is known of a model before any worker holds its weights.

    Attributes:
        shapes: Of every parameter, by name. A tied one has only its first name, and LoRA changes none.
        dtypes: What each is kept in.
        trained: The names of those that a checkpoint holds: the text part, or with LoRA the adapters.
    """

    def __init__(self, folder: Path, config: TrainEngineConfig, dtype: torch.dtype, scope: Scope) -> None:
        self.folder, self.dtype, self.scope = folder, dtype, scope
        model = _read(folder, scope, lambda name, weight: None)
        _make_buffers_float32(model)
        original = {id(parameter) for parameter in model.parameters()}
        self._skeleton = adapt_model(
            model,
            config.lora_rank,
            config.lora_alpha,
            config.activation_checkpointing,
            config.seed,
            scope,
            config.lora_dropout,
        )
        self.config, named = model.config, named_parameters(model)
        self.shapes = {name: Region.all_of(name, parameter.shape).whole for name, parameter in named.items()}
        self._adapters = {name: one.detach() for name, one in named.items() if id(one) not in original}
        self.trained = {name for name, parameter in named.items() if parameter.requires_grad}
        masters = self.trained if config.optimizer or config.lora_rank else ()
        self.dtypes = {name: torch.float32 if name in masters else dtype for name in named}
        replace_parameters(model, lambda name, one: torch.empty(one.shape, dtype=self.dtypes[name], device="meta"))

    def skeleton(self) -> Any:
        """A new model whose parameters are on the meta device. With LoRA, it has peft's wrapper."""
        return copy.deepcopy(self._skeleton)

    def with_adapters(self, gather: Gather) -> Any:
        """A skeleton. With LoRA it holds the trained weights, since peft saves and merges only those that it holds."""
        model = self.skeleton()
        if self._adapters:
            trained = gather(sorted(self.trained))
            replace_parameters(model, lambda name, _: trained.get(name))
        return model

    def export(self, folder: Path, stop_ids: Sequence[int], gather: Gather, **options: Any) -> None:
        """Write the model with the weights that `gather` gives by name. `options` are those of `export_model`."""
        export_model(self.with_adapters(gather), folder, stop_ids, gather=gather, **options)

    @torch.no_grad()
    def stream(self, blocks: Iterable[Block]) -> None:
        """Fill blocks of weights with the values that a run starts from. Those of the optimizer are left alone."""
        wanted = by_name(block for block in blocks if block.region.name.startswith(WEIGHTS))

        def take(name: str, weight: Tensor) -> None:
            for block in wanted.pop(f"{WEIGHTS}.{name}", ()):
                block.fill_from(weight)

        for name, weight in self._adapters.items():
            take(name, weight)
        if wanted:
            _read(self.folder, self.scope, take)
        assert not wanted, f"transformers did not load {sorted(wanted)}"


def replace_parameters(
    model: nn.Module, make: Callable[[str, nn.Parameter], Tensor | None], within: nn.Module | None = None
) -> None:
    """Put `make(name, parameter)` in each one's place, unless that is None. Ties are kept."""
    names = {id(parameter): name for name, parameter in named_parameters(model).items()}
    scope, made = within or model, dict[int, nn.Parameter]()
    for old in list(scope.parameters()):
        if (values := make(names[id(old)], old)) is not None:
            made[id(old)] = nn.Parameter(values, old.requires_grad)
    for module in scope.modules():
        own = module._parameters  # noqa: SLF001
        own.update({key: made[id(old)] for key, old in own.items() if id(old) in made})


def _read(folder: Path, scope: Scope, take: Callable[[str, Tensor], None]) -> Any:
    """Load the model, showing `take` each whole weight. What stays has its shape, and takes no memory."""
    root: list[Any] = []
    names: dict[nn.Module, list[str]] = {}
    watch = HeapWatch()

    def on_module(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, PreTrainedModel) and not (root and parent in root[0].modules()):
            root[:] = [parent]  # the outermost model is the last to be given a part

    def on_parameter(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        if weight.is_meta:  # the model is still being built
            return None
        watch()
        if not names:
            for prefix, one in root[0].named_modules(remove_duplicate=False):
                names.setdefault(one, []).append(prefix)
        for prefix in names[module]:
            take(f"{prefix}.{name}".lstrip("."), weight.detach())
        if module in (root[0].get_input_embeddings(), root[0].get_output_embeddings()):
            return None  # transformers compares their values, to see whether they are tied
        placeholder = nn.Parameter(weight.new_zeros(()).expand(weight.shape), weight.requires_grad)
        placeholder._is_hf_initialized = True  # type: ignore[attr-defined]  # noqa: SLF001
        return placeholder

    with (
        environment_variable("HF_DEACTIVATE_ASYNC_LOAD", "1"),  # or its threads read ahead through the whole model
        hooks.register_module_module_registration_hook(_in_this_thread(on_module)),
        hooks.register_module_parameter_registration_hook(_in_this_thread(on_parameter)),
    ):
        return read_model(str(folder), _stored_dtype(folder), scope)


def _make_buffers_float32(model: Any) -> None:
    """Computed buffers, such as an embedding's scale, were rounded to the dtype that the weights are stored in."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        return None if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    if model.dtype != torch.float32:
        with hooks.register_module_parameter_registration_hook(_in_this_thread(to_meta)), torch.random.fork_rng([]):
            exact = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)  # noqa: SLF001
        stored = model.state_dict().keys()
        for name, buffer in list(model.named_buffers()):
            if buffer.is_floating_point():
                buffer.data = buffer.float() if name in stored else exact.get_buffer(name)


def _stored_dtype(folder: Path) -> torch.dtype:
    """In the dtype of its file, a weight is memory-mapped, so only the part that a worker copies is ever read."""
    kinds = set()
    for name in files_to_load(folder):
        if name.endswith(".safetensors"):
            with safe_open(folder / name, "pt") as file:
                kinds |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    floats = {kind for kind in kinds if "F" in kind}
    return torch.bfloat16 if floats == {"BF16"} else torch.float16 if floats == {"F16"} else torch.float32


def _in_this_thread(hook: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()
    return lambda *args: hook(*args) if threading.get_ident() == thread else None
