"""The settings that all recipes have. Each is a keyword, a flag and a TOML key. None is left to the run."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from shoal.engine import ModelAllocation
from shoal.errors import ConfigError
from shoal.recipes._parse_settings import about, check_table, flag, parse_toml, parse_workers, settings_of
from shoal.recipes._rows_in_memory import as_recorded

Changeable = Literal["reward", "env", "tool", "dtype", "warmup-steps"]
"""What a checkpoint does not depend on, so that a resume can change it if it is told to."""
_Droppable = Literal["context-reasoning", "reasoning", "call-text", "tools", "weights", "rows", "ties"]
_ALL_LINEAR = "all-linear"  # peft's name for the default targets
_OF_LORA = ("lora_alpha", "lora_target", "lora_dropout", "train_module")
LATER_SETTINGS: dict[str, Any] = {
    **{"final_lr": 0.0, "optimizer": "adamw", "adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8},
    **{"lora_target": [], "lora_dropout": 0.0, "train_module": [], "quantize": None},
}
"""The settings that a resume must keep and that the first release lacked, with the values that its runs had."""
_ROW_FORMATS = "messages, sharegpt, prompt-completion, question-answer, alpaca or text"


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """What decides how data becomes tokens. `shoal data` takes these too."""

    model: Annotated[str, about("a Hugging Face causal LM, by name or folder", "NAME_OR_DIR")]
    data: Annotated[
        Sequence[str] | str,
        about(
            "a file, folder, glob, URL or OWNER/NAME[:CONFIG][:SPLIT] on the Hub; may be repeated", "SOURCE[@WEIGHT]"
        ),
    ]
    format: Annotated[str, about(f"the shape of rows: {_ROW_FORMATS}", "SHAPE")] = "auto"
    prompt_column: Annotated[str | None, about("the column of the user's turn", "NAME")] = None
    completion_column: Annotated[str | None, about("the column of the assistant's turn", "NAME")] = None
    messages_column: Annotated[str | None, about("the column of whole conversations", "NAME")] = None
    text_column: Annotated[str | None, about("the column of plain text", "NAME")] = None
    context_column: Annotated[Sequence[str], about("a column to add to the prompt; may be repeated", "NAME")] = ()
    ignore_column: Annotated[Sequence[str], about("a column to leave unread; may be repeated", "NAME")] = ()
    chat_template: Annotated[
        str | None, about("in place of the model's own: a Jinja file, or another model's", "FILE_OR_MODEL")
    ] = None
    template_variable: Annotated[
        Sequence[str], about("for the chat template, as in enable_thinking=false; may be repeated", "NAME=VALUE")
    ] = ()
    parse_special_tokens: Annotated[bool, about("read a special token's text in a message as that token")] = False
    drop: Annotated[Sequence[_Droppable], about("leave this out of the data on purpose; may be repeated")] = ()
    max_length: Annotated[
        int | None, about("cut each row at this many tokens (default: cut nothing, up to the model's context)", ge=2)
    ] = None
    split_text: Annotated[bool, about("split plain text at --max-length, and lose none of it")] = False

    @property
    def sources(self) -> Sequence[str]:
        """The entries of `data`, which is a plain text if there is only one."""
        return [self.data] if isinstance(self.data, str) else self.data


@dataclass(frozen=True, kw_only=True)
class _Outputs:
    out: Annotated[str, about("the run directory, or a URL such as s3://...; an existing run is resumed", "DIR")]
    eval_data: Annotated[
        str | None,
        about("held-out rows, or a share of the data such as 0.05; evaluated before and after", "SOURCE|FRACTION"),
    ] = None
    eval_every: Annotated[int | None, about("also evaluate after every N steps", ge=1)] = None
    keep_best: Annotated[bool, about("also keep the checkpoint of the step with the best evaluation")] = False
    report_to: Annotated[
        Sequence[Literal["tensorboard", "wandb"]], about("also send metrics there; may be repeated")
    ] = ()


@dataclass(frozen=True, kw_only=True)
class _Optimization:
    steps: Annotated[int | None, about("train for this many steps, into further epochs as needed", ge=1)] = None
    epochs: Annotated[int | None, about("train for this many passes over the data (default: 1)", ge=1)] = None
    batch_size: Annotated[int, about("rows in a step, over all workers", ge=1)] = 8
    lr: Annotated[float | None, about("peak learning rate (default: 2e-5; 2e-4 with LoRA)", ge=0)] = None
    schedule: Annotated[Literal["cosine", "linear", "constant"], about("the decay after warm-up")] = "cosine"
    warmup_steps: Annotated[int | None, about("steps of linear warm-up (default: 3% of them)", ge=0)] = None
    final_lr: Annotated[float, about("the learning rate that the decay ends at", ge=0)] = 0.0
    optimizer: Annotated[
        Literal["adamw", "adamw-8bit", "adafactor", "sgd"], about("the last three take less memory")
    ] = "adamw"
    adam_beta1: Annotated[float, about("AdamW's decay rate for the gradient's mean", ge=0, lt=1)] = 0.9
    adam_beta2: Annotated[float, about("AdamW's decay rate for the gradient's square", ge=0, lt=1)] = 0.999
    adam_epsilon: Annotated[float, about("what AdamW adds to its denominator", gt=0)] = 1e-8
    weight_decay: Annotated[float, about("decoupled weight decay, on matrices only", ge=0)] = 0.0
    max_grad_norm: Annotated[float, about("clip the gradient to this norm; 0 does not clip", ge=0)] = 1.0
    seed: Annotated[int, about("fixes the order of rows, dropout and LoRA's start", ge=0, le=2**63 - 1)] = 0
    shuffle: Annotated[bool, about("shuffle the rows anew each epoch")] = True
    lora: Annotated[int, about("train LoRA adapters of this rank; 0 trains every weight", "RANK", ge=0)] = 0
    lora_alpha: Annotated[float | None, about("LoRA's scale (default: twice the rank)", gt=0)] = None
    lora_target: Annotated[
        Sequence[str], about("a layer to adapt, such as q_proj (default: all linear ones); may be repeated", "NAME")
    ] = ()
    lora_dropout: Annotated[float, about("dropout on the adapters' inputs", ge=0, lt=1)] = 0.0
    train_module: Annotated[
        Sequence[str], about("with LoRA, a module to train whole, such as lm_head; may be repeated", "NAME")
    ] = ()


@dataclass(frozen=True, kw_only=True)
class ComputeSettings:
    workers: Annotated[
        str | None,
        about("the number of workers (default: 1 to every GPU, else to every Slurm node)", "N|MIN:MAX"),
    ] = None
    cluster: Annotated[
        Literal["local", "ray", "slurm"], about("this machine, its Ray cluster or RAY_ADDRESS's, or its Slurm job")
    ] = "local"
    interface: Annotated[
        str | None, about("on a cluster, the network for all traffic (default: Ray's or Slurm's)", "NAME_OR_NETWORK")
    ] = None
    encrypt_bulk: Annotated[bool, about("on a cluster, encrypt the files that go to and from workers")] = True
    device: Annotated[Literal["auto", "cpu", "cuda"], about("auto uses GPUs if there are any")] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "fp32", "bfloat16", "bf16"],
        about("precision of compute: bfloat16 on GPUs that have it, and on some CPUs"),
    ] = "auto"
    quantize: Annotated[Literal["nf4"] | None, about("hold the frozen linear layers in 4 bits, as QLoRA does")] = None
    micro_batch_tokens: Annotated[
        int | None, about("tokens computed at once; lower it to save memory (default: by device and batch)", ge=1)
    ] = None
    activation_checkpointing: Annotated[bool, about("recompute activations: less memory, slower steps")] = False
    engine: Annotated[
        str | None, about("shard the model, as in fsdp:d4t2 or megatron:p2t2 (default: whole on each worker)", "LAYOUT")
    ] = None
    deterministic: Annotated[bool, about("the same bits under any number of workers")] = False


@dataclass(frozen=True, kw_only=True)
class _Recovery:
    may_change: Annotated[Sequence[Changeable], about("resume although this has changed; may be repeated")] = ()
    checkpoint_every: Annotated[int | None, about("also save after every N steps", ge=1)] = None
    checkpoint_minutes: Annotated[float, about("save after this many minutes", gt=0)] = 10.0
    keep_checkpoints: Annotated[int, about("how many checkpoints stay on disk", ge=1)] = 2
    shard_copies: Annotated[bool, about("with an engine, keep a copy of each shard in another worker's memory")] = True
    max_failures: Annotated[
        int | None, about("failures to survive; -1 for any (default: any, while there is progress)", ge=-1)
    ] = None
    heartbeat_timeout: Annotated[
        float, about("evict a worker that is silent for this many seconds", "SECONDS", gt=0)
    ] = 10.0
    step_timeout: Annotated[
        float | None,
        about("evict a worker that holds up progress for this long (default: learnt from the run)", "SECONDS", gt=0),
    ] = None


@dataclass(frozen=True, kw_only=True)
class _Swarm:
    swarm: Annotated[
        str | None, about("found a swarm, or join one through its peers' addresses, with commas", "new|ADDRESS")
    ] = None
    swarm_secret_file: Annotated[
        str | None, about("holds the swarm's secret (default: SHOAL_SWARM_SECRET; a founder makes one)", "FILE")
    ] = None
    swarm_listen: Annotated[
        str | None, about("where peers connect (default: a free port on all interfaces)", "HOST|PORT|HOST:PORT")
    ] = None
    swarm_announce: Annotated[str | None, about("the address to tell peers, if it is forwarded", "HOST[:PORT]")] = None
    swarm_steps: Annotated[int, about("steps of each peer in a round", ge=1)] = 100
    swarm_lr: Annotated[float, about("the outer step's learning rate", gt=0)] = 0.8
    swarm_momentum: Annotated[float, about("the outer step's Nesterov momentum", ge=0, lt=1)] = 0.5
    swarm_min_peers: Annotated[int, about("train only while there are this many, this one included", ge=1)] = 1
    swarm_wait: Annotated[
        float, about("once a peer has finished a round, for how many seconds slower ones train on", "SECONDS", ge=0)
    ] = 30.0
    swarm_timeout: Annotated[
        float, about("go on without a peer that is silent for this many seconds", "SECONDS", gt=0)
    ] = 30.0


@dataclass(frozen=True, kw_only=True)
class TrainConfig(_Swarm, _Recovery, ComputeSettings, _Optimization, _Outputs, DataConfig):
    """The settings of `sft`, which every recipe has. `help(sft)` describes them.

    To give your own recipe more, subclass it as a frozen dataclass with `kw_only=True`. A field is a bool, an int, a
    float, a str or a `Literal`, and may be optional or a tuple. Add help and limits with `msgspec.Meta`, as in
    `beta: Annotated[float, Meta(ge=0, description="...")] = 0.1`. A resume with another value for it is refused.
    """

    compile: Annotated[bool, about("fuse the model's small operations: faster steps, a slower start, more memory")] = (
        False
    )

    def __post_init__(self) -> None:
        self._check_swarm()
        if self.compile and self.deterministic:
            raise ConfigError(
                "Compiled kernels may round differently on each worker. Leave out --compile or --deterministic."
            )
        if self.workers is not None:
            parse_workers(self.workers, "--workers")
        if self.interface is not None and self.cluster == "local":
            raise ConfigError("--interface needs --cluster ray or slurm: on one machine, all traffic is on loopback.")
        if self.steps is not None and self.epochs is not None:
            raise ConfigError("Give --steps or --epochs, not both.")
        for name in self._given("eval_every", "keep_best") if self.eval_data is None else ():
            raise ConfigError(f"{flag(name)} needs --eval-data: give held-out rows, or a share such as 0.05.")
        for name in () if self.lora else self._given(*_OF_LORA):
            raise ConfigError(f"{flag(name)} needs --lora, which gives the rank.")
        if _ALL_LINEAR in names_in(self, "lora_target"):
            raise ConfigError(
                f"--lora-target {_ALL_LINEAR} stands alone, for every layer that can take an adapter. "
                "To train another module too, such as lm_head, give --train-module."
            )
        for name in () if "adamw" in self.optimizer else self._given("adam_beta1", "adam_beta2", "adam_epsilon"):
            raise ConfigError(f"{flag(name)} is for AdamW, and --optimizer is {self.optimizer}. Leave one out.")
        if self.final_lr and self.schedule == "constant":
            raise ConfigError("--final-lr needs a decay. Give --schedule cosine or --schedule linear.")
        if self.lr is not None and self.final_lr > self.lr:
            raise ConfigError(f"--final-lr {self.final_lr:g} is above --lr {self.lr:g}. It is a rate, not a share.")
        if self.engine is not None:
            self._check_engine(ModelAllocation.from_str(self.engine))

    def identity(self) -> dict[str, Any]:
        """The settings that a resume must keep, and that a swarm's peers must share. They include a subclass's own."""
        built_in = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("shoal."))
        own = [field.name for field in fields(self) if field.name not in vars(built_in)["__dataclass_fields__"]]
        names = ("batch_size", "seed", "shuffle", "lr", "schedule", "weight_decay", "max_grad_norm", "lora")
        recorded = self.recorded() | {name: names_in(self, name) for name in ("lora_target", "train_module")}
        return {name: recorded.get(name) for name in (*names, "lora_alpha", *LATER_SETTINGS, *own)}

    def recorded(self) -> dict[str, Any]:
        """The settings that have a value, as `config.toml` records them."""
        values = {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}
        values["data"] = as_recorded(self.data) if isinstance(self.data, str) else [*map(as_recorded, self.data)]
        values["eval_data"] = self.eval_data and as_recorded(self.eval_data)
        return {name: value for name, value in values.items() if value is not None}

    def _given(self, *names: str) -> list[str]:
        """Those of these settings that do not have their defaults."""
        return [name for name in names if getattr(self, name) != getattr(TrainConfig, name)]

    def _check_swarm(self) -> None:
        if self.swarm is None:
            for field in fields(_Swarm):
                if getattr(self, field.name) != field.default:
                    raise ConfigError(f"{flag(field.name)} needs --swarm new, or --swarm with a peer's address.")
        elif self.deterministic:
            raise ConfigError("In a swarm, timing decides what is averaged. Leave out --deterministic.")
        elif not self.shuffle:
            raise ConfigError("With --no-shuffle, a swarm's peers would all draw the same rows. Leave it out.")

    def _check_engine(self, allocation: ModelAllocation) -> None:
        if self.deterministic:
            raise ConfigError("--deterministic needs the whole model on every worker. Leave it or --engine out.")
        for name in self._given("quantize", "compile"):
            raise ConfigError(f"{flag(name)} needs the whole model on every worker. Leave it or --engine out.")
        if self.optimizer != "adamw":
            raise ConfigError(f"--engine shards only AdamW's state. Leave it or --optimizer {self.optimizer} out.")
        unit = allocation.parallel.model_parallel_size
        least, most = (unit, unit) if self.workers is None else parse_workers(self.workers, "--workers")
        if most - most % unit < least:
            raise ConfigError(
                f"--engine {self.engine} needs a multiple of {unit} workers, and --workers is {self.workers}. "
                f"Use --workers {least + -least % unit}."
            )


def names_in(config: TrainConfig, setting: str) -> list[str]:
    """The modules that a setting names. An entry may list several with commas, as other tools have them."""
    names = sorted({name.strip() for entry in getattr(config, setting) for name in entry.split(",")})
    return [] if (setting, names) == ("lora_target", [_ALL_LINEAR]) else names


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
    "lora_r": "lora",
    "target_modules": "lora_target",
    "lora_target_modules": "lora_target",
    "modules_to_save": "train_module",
    "lora_modules_to_save": "train_module",
    "load_in_4bit": "quantize",
    "optim": "optimizer",
    "min_lr": "final_lr",
    "load_best_model_at_end": "keep_best",
    "chat_template_path": "chat_template",
    "dataset_name": "data",
    "val_set_size": "eval_data",
    "torch_compile": "compile",
    "bf16": "dtype",
    "fp16": "dtype",
    "num_generations": "group_size",
    "max_completion_length": "max_new_tokens",
    "reward_funcs": "reward",
    "beta": "kl",
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "num_iterations": "iterations",
    "environment_factory": "env",
    "tools": "tool",
    "max_tool_calling_iterations": "max_turns",
    "mask_truncated_completions": "drop_truncated",
    "use_vllm": "sampler",
    "vllm_server_base_url": "sampler_url",
    "teacher_model_name_or_path": "teacher",
}

_Config = TypeVar("_Config")


def load_config(
    kind: type[_Config], file: Path | None, flags: Mapping[str, Any], part_of: type[TrainConfig] | None = None
) -> _Config:
    """Defaults, then the file, then flags. The file may have all the settings of `part_of`."""
    stored = {} if file is None else check_table(str(file), parse_toml(file, "--config"), part_of or kind, ALIASES)
    overridden = {"steps", "epochs"} if {"steps", "epochs"} & flags.keys() else set()
    if flags.get("lora") == 0:
        overridden.update(_OF_LORA, ["quantize"])
    settings = settings_of(kind)
    values = {name: value for name, value in stored.items() if name in settings and name not in overridden}
    values |= {name: settings[name].check(value, flag(name)) for name, value in flags.items()}
    if missing := [one.flag for one in settings.values() if one.default is MISSING and one.name not in values]:
        raise ConfigError(f"{' and '.join(missing)} must be given, directly or in the --config file.")
    return kind(**values)
