"""Decides whether a server that the user has started can sample for this run. It changes nothing on the server."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shoal._lm import sampled_fingerprint
from shoal.errors import ConfigError
from shoal.rollouts._settings import RolloutSettings
from shoal.rollouts._vllm.client import Check, Client, ErrorAnswer
from shoal.rollouts._vllm.completions import GENERATE
from shoal.rollouts._vllm.needs import Needs, check_can_reload

_ROUTES = ("/collective_rpc", "/update_weight_version", "/weight_info", "/server_info", "/is_paused", "/wake_up")
_TOKENS_AT_ONCE = 1 << 15


class ServerFacts(NamedTuple):
    """What tells this server from any other, and the model that it was started with."""

    instance: str
    model: str


def starting_advice(settings: RolloutSettings, needs: Needs) -> str:
    variables = (f"{name}={value}" for name, value in needs.variables.items())
    command = shlex.join([*variables, "vllm", "serve", settings.config.model, "--host", "127.0.0.1", *needs.arguments])
    return f"This starts a server that suits the run:\n  {command}"


def examine(client: Client, settings: RolloutSettings, needs: Needs, model_folder: Path, check: Check) -> ServerFacts:
    """Raises `ConfigError` if the server does not suit, and `SamplerLost` if it does not answer."""

    def refusal(reason: str) -> ConfigError:
        return ConfigError(f"{client.name} {reason}. {starting_advice(settings, needs)}")

    client.call("/v1/models", check)  # It asks for the API key, if there is one.
    wanted = [GENERATE, *_ROUTES, *(["/v1/load_lora_adapter"] if needs.adapter_rank else [])]
    if missing := [route for route in wanted if not client.has_route(route, check)]:
        raise refusal(f"lacks routes that Shoal needs: {', '.join(missing)}")
    config = client.call("/server_info?config_format=json", check)["vllm_config"]
    if reason := _other_model(config["model_config"], settings.config.model, model_folder):
        raise refusal(reason)
    if reason := _unsuitable_setting(config, needs) or _other_tokenizer(client, settings.load_tokenizer(), check):
        raise refusal(reason)
    check_can_reload(model_folder, config["device_config"]["device"])
    return ServerFacts(config["instance_id"], config["model_config"]["model"])


def _other_model(theirs: Mapping[str, Any], name: str, folder: Path) -> str | None:
    """vLLM tells only the name of its model. If that is a folder that we can read too, its files decide."""
    path = Path(theirs["model"])
    if path.is_absolute() and (fingerprint := sampled_fingerprint(path)):
        is_same = fingerprint == sampled_fingerprint(folder)
        return None if is_same else f"has another model, {path}, whose files differ from those of --model {name}"
    if name in (theirs["model"], theirs["served_model_name"]):
        return None
    return (
        f"has another model, {theirs['model']}, than --model {name}. If that is the same model in another place, "
        f"say so by starting the server with --served-model-name {shlex.quote(name)}"
    )


def _unsuitable_setting(config: Mapping[str, Any], needs: Needs) -> str | None:
    model, rank = config["model_config"], (config["lora_config"] or {}).get("max_lora_rank", 0)
    if model["logprobs_mode"] != "processed_logprobs":
        return f"gives {model['logprobs_mode']}, and not the log-probabilities after temperature and top-p"
    if model["max_model_len"] < (needs.context or 0):
        return (
            f"has a context of {model['max_model_len']:,} tokens, and an episode may have {needs.context:,}. "
            "Give it more, or lower --max-length"
        )
    if rank < needs.adapter_rank:
        return f"takes adapters only up to rank {rank}" if rank else "takes no adapters"
    return None


def _other_tokenizer(client: Client, tokenizer: Any, check: Check) -> str | None:
    """Compares the text of every token. Versions of transformers differ in the spaces that they put between them."""
    ids = sorted(tokenizer.get_vocab().values())
    for start in range(0, len(ids), _TOKENS_AT_ONCE):
        some = ids[start : start + _TOKENS_AT_ONCE]
        try:
            theirs = client.call("/detokenize", check, {"tokens": some})["prompt"]
        except (ConfigError, ErrorAnswer):
            client.call("/weight_info", check)  # which raises if the cause is that the server is dying
            return "has no tokenizer that can read the tokens of --model"
        if "".join(theirs.split()) != "".join(tokenizer.decode(some).split()):
            return "has another tokenizer than --model"
    return None
