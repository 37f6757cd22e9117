"""The settings that all recipes have. Each is a flag and a TOML key. None means that the run works it out."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, TypeVar

from shoal.engine import ModelAllocation
from shoal.errors import ConfigError
from shoal.recipes._settings import About, build, flag, parse_workers, read_toml

_ROW_FORMATS = "messages, sharegpt, prompt-completion, question-answer, alpaca or text"
CHANGEABLE = ("reward", "dtype", "warmup-steps")
"""The facts of a run that a checkpoint does not depend on, so that the run can go on with others if told to."""
_DROPPABLE = ("context-reasoning", "reasoning", "call-text", "tools", "weights", "rows")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """What decides how a file becomes tokens. `shoal data` takes these too."""

    model: Annotated[str, About("a Hugging Face causal LM, by name or folder", "NAME_OR_DIR")]
    data: Annotated[str, About("JSON Lines, JSON, CSV, TSV or Parquet, gzipped or not", "FILE")]
    format: Annotated[str, About(f"the shape of rows: {_ROW_FORMATS}", "SHAPE")] = "auto"
    prompt_column: Annotated[str | None, About("the column of the user's turn", "NAME")] = None
    completion_column: Annotated[str | None, About("the column of the assistant's turn", "NAME")] = None
    messages_column: Annotated[str | None, About("the column of whole conversations", "NAME")] = None
    text_column: Annotated[str | None, About("the column of plain text", "NAME")] = None
    context_column: Annotated[tuple[str, ...], About("a column to add to the prompt; may be repeated", "NAME")] = ()
    ignore_column: Annotated[tuple[str, ...], About("a column to leave unread; may be repeated", "NAME")] = ()
    template_variable: Annotated[
        tuple[str, ...], About("for the chat template, as in enable_thinking=false; may be repeated", "NAME=VALUE")
    ] = ()
    parse_special_tokens: Annotated[bool, About("turn the spelling of a special token in a message into it")] = False
    drop: Annotated[
        tuple[str, ...], About("leave this out of the data on purpose; may be repeated", choices=_DROPPABLE)
    ] = ()
    max_length: Annotated[
        int | None, About("cut each row at this many tokens (default: cut nothing, up to the model's context)", least=2)
    ] = None
    split_text: Annotated[bool, About("split plain text at --max-length, and lose none of it")] = False


@dataclass(frozen=True, kw_only=True)
class TrainConfig(DataConfig):
    out: Annotated[str, About("the run directory, or a URL such as s3://...; the same command resumes it", "DIR")]
    workers: Annotated[str | None, About("how many (default: 1 on a CPU, else 1 to every GPU)", "N|MIN:MAX")] = None
    cluster: Annotated[
        str, About("this machine, or the Ray that it is a node of (or RAY_ADDRESS)", choices=("local", "ray"))
    ] = "local"
    interface: Annotated[
        str | None, About("on Ray, the network for all traffic (default: Ray's own)", "NAME_OR_NETWORK")
    ] = None
    encrypt_bulk: Annotated[bool, About("on Ray, encrypt the files that go to and from workers")] = True

    steps: Annotated[int | None, About("train for this many steps, into further epochs as needed", least=1)] = None
    epochs: Annotated[int | None, About("or for this many passes over the data (default: 1)", least=1)] = None
    batch_size: Annotated[int, About("rows in a step, over all workers", least=1)] = 8
    lr: Annotated[float | None, About("peak learning rate (default: 2e-5; 2e-4 with LoRA)", "X", least=0)] = None
    schedule: Annotated[str, About("the decay after warm-up", choices=("cosine", "linear", "constant"))] = "cosine"
    warmup_steps: Annotated[int | None, About("steps of linear warm-up (default: 3% of them)", least=0)] = None
    weight_decay: Annotated[float, About("AdamW's decay, on matrices only", "X", least=0)] = 0.0
    max_grad_norm: Annotated[float, About("clip the gradient to this norm; 0 does not clip", "X", least=0)] = 1.0
    seed: Annotated[int, About("fixes the order of rows, dropout and LoRA's start", least=0, below=2**63)] = 0
    shuffle: Annotated[bool, About("shuffle the rows anew each epoch")] = True
    lora: Annotated[int, About("train LoRA adapters of this rank; 0 trains every weight", "RANK", least=0)] = 0
    lora_alpha: Annotated[float | None, About("LoRA's scale (default: twice the rank)", "X", above=0)] = None

    eval_data: Annotated[str | None, About("held-out rows, evaluated before and after training", "FILE")] = None
    eval_every: Annotated[int | None, About("also evaluate after every N steps", least=1)] = None

    device: Annotated[str, About("GPUs if there are any", choices=("auto", "cpu", "cuda"))] = "auto"
    dtype: Annotated[
        str,
        About(
            "precision of compute: bfloat16 on GPUs that have it",
            choices=("auto", "float32", "fp32", "bfloat16", "bf16"),
        ),
    ] = "auto"
    micro_batch_tokens: Annotated[
        int | None, About("tokens computed at once; lower it to save memory (default: by device and batch)", least=1)
    ] = None
    activation_checkpointing: Annotated[bool, About("recompute activations: less memory, slower steps")] = False
    engine: Annotated[
        str | None, About("shard the model, as in fsdp:d4t2 or megatron:p2t2 (default: whole on each worker)", "LAYOUT")
    ] = None
    deterministic: Annotated[bool, About("the same bits under any number of workers")] = False

    may_change: Annotated[
        tuple[str, ...], About("resume although this has changed; may be repeated", choices=CHANGEABLE)
    ] = ()
    checkpoint_every: Annotated[int | None, About("also save after every N steps", least=1)] = None
    checkpoint_minutes: Annotated[float, About("save after this many minutes", "X", above=0)] = 10.0
    keep_checkpoints: Annotated[int, About("how many stay on disk", least=1)] = 2
    max_failures: Annotated[
        int | None, About("failures to survive; -1 for any (default: any, while there is progress)", least=-1)
    ] = None
    heartbeat_timeout: Annotated[float, About("evict a worker that is silent for this long", "SECONDS", above=0)] = 10.0
    step_timeout: Annotated[
        float | None, About("evict a worker that holds up progress for this long", "SECONDS", above=0)
    ] = None

    report_to: Annotated[
        tuple[str, ...], About("also send metrics there; repeat it for both", choices=("tensorboard", "wandb"))
    ] = ()

    swarm: Annotated[
        str | None, About("found a swarm, or join one through its peers' addresses, with commas", "new|ADDRESS")
    ] = None
    swarm_secret_file: Annotated[
        str | None, About("holds the swarm's secret (default: SHOAL_SWARM_SECRET; a founder makes one)", "FILE")
    ] = None
    swarm_listen: Annotated[
        str | None, About("where peers connect (default: a free port on all interfaces)", "HOST|PORT|HOST:PORT")
    ] = None
    swarm_announce: Annotated[str | None, About("the address to tell peers, if it is forwarded", "HOST[:PORT]")] = None
    swarm_steps: Annotated[int, About("steps of each peer in a round", least=1)] = 100
    swarm_lr: Annotated[float, About("the outer step's learning rate", "X", above=0)] = 0.8
    swarm_momentum: Annotated[float, About("its Nesterov momentum", "X", least=0, below=1)] = 0.5
    swarm_min_peers: Annotated[int, About("train only while there are this many, this one included", least=1)] = 1
    swarm_wait: Annotated[
        float, About("once a peer has finished a round, how long slower ones train on", "SECONDS", least=0)
    ] = 30.0
    swarm_timeout: Annotated[float, About("go on without a peer that is silent this long", "SECONDS", above=0)] = 30.0

    def __post_init__(self) -> None:
        self._check_swarm()
        if self.workers is not None:
            parse_workers(self.workers, "--workers")
        if self.interface is not None and self.cluster != "ray":
            raise ConfigError("--interface needs --cluster ray: on one machine, all traffic is on loopback.")
        if self.steps is not None and self.epochs is not None:
            raise ConfigError("Give --steps or --epochs, not both.")
        if self.eval_every is not None and self.eval_data is None:
            raise ConfigError("--eval-every needs --eval-data: no rows are held out unless you give them.")
        if self.lora_alpha is not None and not self.lora:
            raise ConfigError("--lora-alpha needs --lora RANK.")
        if self.engine is not None:
            self._check_engine(ModelAllocation.from_str(self.engine))

    def identity(self) -> dict[str, Any]:
        """The settings that a resume must keep, and that a swarm's peers must share. `resume.facts_of` has more."""
        names = ("batch_size", "seed", "shuffle", "lr", "schedule", "weight_decay", "max_grad_norm", "lora")
        return {name: getattr(self, name) for name in (*names, "lora_alpha")}

    def _check_swarm(self) -> None:
        if self.swarm is None:
            for field in fields(self):
                if field.name.startswith("swarm_") and getattr(self, field.name) != field.default:
                    raise ConfigError(f"{flag(field.name)} needs --swarm new, or --swarm with a peer's address.")
        elif self.deterministic:
            raise ConfigError("In a swarm, timing decides what is averaged. Leave out --deterministic.")
        elif not self.shuffle:
            raise ConfigError("With --no-shuffle, a swarm's peers would all draw the same rows. Leave it out.")

    def _check_engine(self, allocation: ModelAllocation) -> None:
        if self.deterministic:
            raise ConfigError("--deterministic needs the whole model on every worker. Leave it or --engine out.")
        unit = allocation.parallel.model_parallel_size
        least, most = (unit, unit) if self.workers is None else parse_workers(self.workers, "--workers")
        if most - most % unit < least:
            raise ConfigError(
                f"--engine {self.engine} needs a multiple of {unit} workers, and --workers is {self.workers}. "
                f"Use --workers {least + -least % unit}."
            )


# What other tools call these settings.
ALIASES = {
    "learning_rate": "lr",
    "model_name_or_path": "model",
    "dataset": "data",
    "output_dir": "out",
    "num_train_epochs": "epochs",
    "max_steps": "steps",
    "max_seq_length": "max_length",
    "chat_template_kwargs": "template_variable",
    "num_workers": "workers",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "micro_batch_tokens",
    "gradient_checkpointing": "activation_checkpointing",
    "lr_scheduler_type": "schedule",
    "save_steps": "checkpoint_every",
    "eval_steps": "eval_every",
    "lora_rank": "lora",
    "bf16": "dtype",
    "fp16": "dtype",
    "num_generations": "group_size",
    "max_completion_length": "max_new_tokens",
    "reward_funcs": "reward",
    "beta": "kl",
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "num_iterations": "iterations",
}

_Config = TypeVar("_Config", bound=DataConfig)


def load_config(
    kind: type[_Config], file: Path | None, flags: Mapping[str, Any], part_of: type[TrainConfig] | None = None
) -> _Config:
    """Defaults, then the file, then flags. The file may have all the settings of `part_of`."""
    stored = {} if file is None else read_toml(file, part_of or kind, ALIASES)
    overridden = {"steps", "epochs"} if {"steps", "epochs"} & flags.keys() else set()
    if flags.get("lora") == 0:
        overridden.add("lora_alpha")
    wanted = kind.__dataclass_fields__.keys() - overridden
    return build(kind, {name: value for name, value in stored.items() if name in wanted}, flags)


def derived_settings(given: TrainConfig, resolved: TrainConfig) -> list[str]:
    """Those that the run worked out from the rest. The device is not one: it comes from the machine alone."""
    before, after = vars(given), vars(resolved)
    return [name for name, was in before.items() if was in (None, "auto") and after[name] != was and name != "device"]
