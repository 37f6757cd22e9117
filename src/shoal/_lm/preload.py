"""What a fork server should import, so that its workers load a model without importing anything."""

from importlib.util import find_spec
from pathlib import Path


def preload_modules(model_type: str | None = None, *, lora: bool = False) -> tuple[str, ...]:
    """Names modules that exist, and that touch neither CUDA nor a thread pool when imported.

    Args:
        model_type: The `model_type` in the model's `config.json`, if it is known.
        lora: Whether the model will have a LoRA adapter.
    """
    modules = ["shoal._lm.loss"]
    if model_type is not None:
        family = model_type.replace("-", "_").removesuffix("_text")
        if _in_transformers(f"models/{family}/modeling_{family}.py"):
            modules.append(f"transformers.models.{family}.modeling_{family}")
    if lora:
        modules.append("peft")
    return tuple(modules)


def _in_transformers(path: str) -> bool:
    # Asking for a submodule's spec would import its parents.
    spec = find_spec("transformers")
    return spec is not None and spec.origin is not None and (Path(spec.origin).parent / path).is_file()
