"""Which class a config stands for, the model inside peft's wrappers, and its part that reads and writes text."""

import copy
import re
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from shoal._lm.source import class_name

_NOT_TEXT = re.compile(r"vision|visual|image|audio")


def model_class(config: Any) -> Any:
    return getattr(transformers, class_name(config) or "")


def empty_model(config: Any, kind: Any = None) -> Any:
    """A model whose parameters are on the meta device."""
    with torch.device("meta"):
        return (kind or model_class(config))._from_config(copy.deepcopy(config))  # noqa: SLF001


def unwrap(model: nn.Module) -> Any:
    """The transformers model, without peft's wrapper."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The model's own keep the names that they have without LoRA's wrappers."""
    return {plain_name(name): parameter for name, parameter in unwrap(model).named_parameters()}


def plain_name(name: str) -> str:
    """A model's own parameter has the name that it has without peft's wrappers. An adapter's name is kept."""
    return name if ".lora_" in name else re.sub(r"(\.token_adapter)?\.base_layer", "", name)


def plain_head(head: Any) -> Any:
    """The layer inside the wrapper through which LoRA trains some tokens' rows. Only the wrapper's weight has those."""
    return getattr(head, "original_module", head)


def text_decoder(model: Any) -> Any:
    """The language model inside a multimodal one, perhaps without its head. Any other model is its own."""
    embeddings, family = model.get_input_embeddings(), model.config.get_text_config().model_type
    inner = (one for one in model.modules() if isinstance(one, PreTrainedModel) and one.config.model_type == family)
    return next((one for one in inner if embeddings in one.modules()), model)


def text_parameters(model: Any) -> set[nn.Parameter]:
    """Those that a row of text passes through. A vision or audio tower is left out, and so is all that serves one."""
    if not any(name == "text_config" or _NOT_TEXT.search(name) for name in model.config.sub_configs):
        return set(model.parameters())
    decoder = text_decoder(model)
    found = {*decoder.parameters(), *model.get_output_embeddings().parameters()}
    for name, module in decoder.named_modules():
        if _NOT_TEXT.search(name) or "CrossAttention" in type(module).__name__:
            found -= set(module.parameters())
    return found
