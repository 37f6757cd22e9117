"""Finds a model's files, fetching them once, so that workers never wait for the Hub or differ in revision."""

import inspect
import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from shoal._base import HubCommit, cause_of, decode_json, lasting_name, model_folder
from shoal.errors import ConfigError

STANDARD_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")
_AGAIN = "Copy or download it again."


@dataclass(frozen=True)
class ModelSource:
    """Where a model's files are, and what its config says."""

    folder: Path
    revision: str | None
    """Its commit, if it is from the Hub."""
    model_type: str
    context: int | None
    """The longest sequence that it has positions for."""
    vocabulary: int | None
    """How many tokens it has embeddings for."""


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any]


def describe_model(name: str, revision: str | None = None, setting: str = "--model") -> ModelSource:
    """Read a model's config, and refuse what is not a causal language model that can be trained."""
    local = model_folder(name, setting)
    folder = _hub_folder(setting, name, revision) if local is None else _whole_model(setting, name, local)
    try:
        config = read_config(folder)
    except Exception as error:  # Each family checks its own fields, and raises what it likes.
        if "trust_remote_code" in str(error):
            raise ConfigError(
                f"{setting} {name} needs code of its own to load, which Shoal never runs. "
                "Use a model that transformers supports."
            ) from error
        raise ConfigError(f"transformers cannot load the config.json of {setting} {name}: {cause_of(error)}") from error
    _check_trainable(setting, name, config)
    commit = folder.name if local is None else None
    vocabulary = getattr(config.get_text_config(), "vocab_size", None)
    return ModelSource(folder, commit, config.model_type, context_of(config), vocabulary)


def latest_revision(name: str) -> str:
    """The commit that a name on the Hub stands for now."""
    return _hub_folder("--model", name, None).name


def read_config(folder: Path | str) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def context_of(config: Any) -> int | None:
    """The longest sequence that a model has positions for, if it has a limit."""
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if not isinstance(limit, int) or limit < 0:
        return None
    # These families count their positions from after the padding token's id.
    is_offset = "roberta" in text.model_type or text.model_type in ("camembert", "data2vec-text", "xmod")
    return limit - (text.pad_token_id or 0) - 1 if is_offset else limit


def balancing_coefficient(config: Any) -> float:
    """The weight of a mixture of experts' balancing loss. As in transformers, it counts with `output_router_logits`."""
    text = config.get_text_config()
    if not any(getattr(one, "output_router_logits", False) for one in (config, text)):
        return 0.0
    found = (getattr(part, name, 0) for part in (text, getattr(text, "ffn_config", None)) for name in _COEFFICIENTS)
    return float(next(filter(None, found), 0.0))


def class_name(config: Any) -> str | None:
    """The name of the transformers class that has all of a checkpoint's weights, and writes text."""
    from transformers.models.auto import modeling_auto as auto

    causal: str | None = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    multimodal: str | None = auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(config.model_type)
    return causal if causal in (config.architectures or ()) else multimodal or causal


def fetch_weights(name: str, source: ModelSource, setting: str = "--model") -> None:
    """Put the weights and side files in `source.folder`, and check that the weights are whole."""
    hub = None if source.revision is None else HubCommit(setting, name, source.revision)

    def fetch(files: Sequence[str]) -> Path | None:
        local = (source.folder / file for file in files if (source.folder / file).is_file())
        return hub.fetch(files) if hub else next(local, None)

    if (first := fetch(_candidates(source.folder))) is None:
        raise ConfigError(f"{setting} {name} has no weights: none of {', '.join(STANDARD_WEIGHTS)}.")
    for file in _shards(first) if first.suffix == ".json" else [first.name]:
        if (path := fetch([file])) is None:
            raise ConfigError(f"{setting} {name} lacks {file}, which its index names. {_AGAIN}")
        _check_weights(path)
    if hub is not None:
        hub.fetch(["generation_config.json"], optional=True)
        hub.fetch_side_files()


def files_to_load(folder: Path, names: Sequence[str] | None = None) -> list[str]:
    """The files that loading the model reads. Its folder may also hold other formats, or a whole training run.

    `names` are where to look for the weights, if not where transformers does.
    """
    paths = [folder / file for file in names or _candidates(folder)]
    first = next(filter(Path.is_file, paths), paths[0])
    configs = [file for file in ("config.json", "generation_config.json") if (folder / file).is_file()]
    return [*configs, first.name, *(_shards(first) if first.suffix == ".json" else ())]


def weight_files(folder: Path, names: Sequence[str] | None = None) -> list[Path]:
    return [folder / name for name in files_to_load(folder, names) if not name.endswith(".json")]


def _candidates(folder: Path) -> Sequence[str]:
    """Where transformers looks for the weights, in order. A config may name a file of its own."""
    named = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    return [named] if named else STANDARD_WEIGHTS


def _whole_model(setting: str, name: str, folder: Path) -> Path:
    if (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise ConfigError(
                f"{setting} {name} has both a model and an adapter, which transformers would load on top of it. "
                "Merge the adapter with peft's `merge_and_unload`, or move its files to another folder."
            )
        return lasting_name(folder).absolute()
    fix = "Give a folder that `save_pretrained` wrote."
    if (folder / "model" / "config.json").is_file():
        fix = f"Give {setting} {folder / 'model'}."
    elif (folder / "adapter_config.json").is_file():
        merged = folder.absolute().parent
        whole = f"{setting} {merged}, which has it merged" if (merged / "config.json").is_file() else "a whole model"
        fix = f"It is an adapter. Give {whole}."
    raise ConfigError(f"{setting} {name} has no config.json. {fix}")


def _hub_folder(setting: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent
    except Exception as error:  # The hub client and its HTTP library share no narrower base.
        raise ConfigError(
            f"{setting} {name} is not a folder, and its config.json cannot be fetched from the Hub. Check the name, "
            f"the network, and for a gated model `hf auth login`. The cause: {cause_of(error)}"
        ) from error


def _check_trainable(setting: str, name: str, config: Any) -> None:
    from transformers.models.auto import modeling_auto as auto

    family, text = config.model_type, config.get_text_config()
    if (
        any(getattr(one, "is_encoder_decoder", False) for one in (config, text))
        or (kind := class_name(config)) is None
        or (family not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not _takes_text_alone(kind))
    ):
        raise ConfigError(f"{setting} {name} is a {family} model, which is not a causal language model.")
    # Only the families that can be encoders heed `is_decoder`. GPT-NeoX is causal, and has it False.
    can_encode = family in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or family == "bert-generation"
    if (
        (can_encode and not getattr(text, "causal", getattr(text, "is_decoder", True)))
        or getattr(text, "use_bidirectional_attention", None) in (True, "all")
        or getattr(text, "attn_type", None) == "bi"
    ):
        raise ConfigError(
            f"{setting} {name} is an encoder, whose tokens see those that follow them. Give a causal language model."
        )
    if getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None):
        raise ConfigError(
            f"{setting} {name} is quantized (its config.json has a quantization_config), which Shoal cannot train. "
            "Give the model that it was made from."
        )


def _takes_text_alone(kind: str) -> bool:
    import transformers

    _, *arguments = inspect.signature(getattr(transformers, kind).forward).parameters.values()
    needed = {one.name for one in arguments if one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD}
    return needed <= {"input_ids"} <= {one.name for one in arguments}


def _shards(index: Path) -> list[str]:
    try:
        return sorted(set(decode_json(index.read_bytes(), _Index).weight_map.values()))
    except (OSError, ValueError) as error:
        raise ConfigError(f"{index} is damaged: {error}. {_AGAIN}") from error


def _check_weights(path: Path) -> None:
    try:
        with path.open("rb") as file:
            head = file.read(64)
        if head.startswith(b"version https://git-lfs"):
            raise ConfigError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
        if path.suffix == ".safetensors":
            safe_open(path, "numpy")  # which checks the header against the file's size
        elif not head.startswith(b"\x80") and not zipfile.is_zipfile(path):  # torch's old format is a bare pickle
            raise ConfigError(f"{path} is cut short or damaged. {_AGAIN}")
    except SafetensorError as error:
        raise ConfigError(f"{path} is cut short or damaged: {error}. {_AGAIN}") from error
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}.") from error
