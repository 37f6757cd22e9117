"""Finds a model's files, fetching them once, so that workers never wait for the Hub or differ in revision."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from shoal.errors import ConfigError

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SAMPLES, _SAMPLE_BYTES = 256, 1 << 14


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    model_type: str
    context: int | None
    """The longest sequence that it has positions for."""


def describe_model(name: str) -> ModelSource:
    """Read a model's config, and refuse what is not a causal language model."""
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    path = _fetcher(name)("config.json")
    if path is None:
        raise ConfigError(f"--model {name} has no config.json. Give a whole model, not an adapter or a run directory.")
    try:
        config = AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"transformers cannot load --model {name}: {str(error).splitlines()[0]}") from error
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or getattr(config, "is_encoder_decoder", False):
        raise ConfigError(f"--model {name} is a {config.model_type} model, which is not a causal language model.")
    text = config.get_text_config()
    if getattr(text, "is_decoder", None) is False and "Masked" in str(config.architectures):
        raise ConfigError(f"--model {name} is a masked language model. Give a causal one.")
    return ModelSource(path.parent, config.model_type, getattr(text, "max_position_embeddings", None))


def fetch_weights(name: str, source: ModelSource) -> str:
    """Put the weights in `source.folder`. Returns a fingerprint, from evenly spaced samples of their bytes."""
    fetch = _fetcher(name, revision=source.folder.name)
    first = next((path for file in _WEIGHTS if (path := fetch(file))), None)
    if first is None:
        raise ConfigError(f"--model {name} has no weights: none of {', '.join(_WEIGHTS)}.")
    fetch("generation_config.json", optional=True)
    files = (
        sorted(set(json.loads(first.read_bytes())["weight_map"].values())) if first.suffix == ".json" else [first.name]
    )
    digest = xxhash.xxh3_128((source.folder / "config.json").read_bytes())
    for file in files:
        if (path := fetch(file)) is None:
            raise ConfigError(f"--model {name} lacks {file}, which its index names. Copy or download it again.")
        size = path.stat().st_size
        with path.open("rb") as weights:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                weights.seek(offset)
                digest.update(weights.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _fetcher(name: str, revision: str | None = None) -> Callable[..., Path | None]:
    """A function that gives the local path of one of the model's files, or None if it has no such file."""
    folder = Path(name).expanduser()

    def from_folder(file: str, **_: Any) -> Path | None:
        return (folder / file).absolute() if (folder / file).is_file() else None

    def from_hub(file: str, *, optional: bool = False) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            with contextlib.suppress(errors.EntryNotFoundError):
                return Path(hf_hub_download(name, file, revision=revision))
        except (OSError, ValueError) as error:
            if not optional:
                raise ConfigError(f"Cannot fetch {file} of --model {name}: {error}") from error
        return None

    return from_folder if folder.is_dir() else from_hub
