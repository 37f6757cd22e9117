"""The engines' settings. Each checks itself when it is made."""

import math
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

from shoal._base import check_choice, check_count, check_kind, check_positive, check_range
from shoal._step import OptimizerConfig
from shoal.engine._allocation import ModelAllocation
from shoal.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class MegatronEngineConfig:
    """The settings that only `MegatronEngine` reads.

    Attributes:
        transformer_engine: Use TransformerEngine's layers for bfloat16 on a GPU, if it is installed.
    """

    transformer_engine: bool = True


@dataclass(frozen=True)
class TrainEngineConfig:
    """The settings of an engine.

    Attributes:
        path: A Hugging Face causal language model, by folder or name.
        backend: An allocation string. It gives the sizes, unless `create_process_group` is given others.
        dtype: The precision of compute: "float32", "bfloat16", or "auto" for bfloat16 on a GPU that has it.
            Trained weights and the optimizer's state are always float32.
        device: "cpu", "cuda", or "auto" for a GPU if there is one.
        optimizer: None makes an engine that only computes log-probabilities, such as a reference model.
        micro_batch_tokens: The most tokens computed at once. By default 1,024 on a CPU and 8,192 on a GPU.
            An `ElasticLoop`'s own `micro_batch_tokens` takes its place.
        activation_checkpointing: Compute each layer again in the backward pass, which saves memory.
        lora_rank: Train LoRA adapters of this rank on the linear layers and experts of the text part. FSDP only.
        lora_alpha: Their scale; by default twice the rank.
        lora_tokens: The ids of tokens whose embeddings are trained beside the adapters, such as those that the model
            has never seen.
        lora_targets: The names of the layers that get an adapter, such as "q_proj". By default all do.
        lora_modules: The names of modules whose every weight is trained beside the adapters, such as "lm_head".
        lora_dropout: The dropout on the adapters' inputs.
        seed: Fixes how the adapters start.
        temperature: Logits are divided by it, in every loss and log-probability.
        dropout: False turns the model's dropout off, so that training scores tokens as a sampler does.
        reshard_after_forward: Whether FSDP frees a layer's gathered weights until its backward pass. False saves
            a third of the traffic, and holds every layer whole in between.
        shard_copies: In an `ElasticLoop`, keep each shard's copy in another worker's host memory, so that a lost worker
            costs no replay.
        offload_dir: Where `offload` writes on a CPU. By default under ~/.cache/shoal.
        memory_saver: Offload through torch-memory-saver, so that the state keeps its addresses on the GPU.
        megatron: The settings that only `MegatronEngine` reads.
        experiment_name: A label that is stored in checkpoints.
        trial_name: A second such label.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    backend: str = "fsdp:d1"
    dtype: str = "auto"
    device: str = "auto"
    optimizer: OptimizerConfig | None = field(default_factory=OptimizerConfig)
    micro_batch_tokens: int | None = None
    activation_checkpointing: bool = False
    lora_rank: int = 0
    lora_alpha: float | None = None
    lora_tokens: Sequence[int] = ()
    lora_targets: Sequence[str] = ()
    lora_modules: Sequence[str] = ()
    lora_dropout: float = 0.0
    seed: int = 0
    temperature: float = 1.0
    dropout: bool = True
    reshard_after_forward: bool = True
    shard_copies: bool = True
    offload_dir: str | os.PathLike[str] | None = None
    memory_saver: bool = False
    megatron: MegatronEngineConfig = field(default_factory=MegatronEngineConfig)
    experiment_name: str = ""
    trial_name: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike) or not os.fspath(self.path):
            raise ConfigError(f"path must be a model's folder or its Hugging Face name, not {self.path!r}.")
        ModelAllocation.from_str(self.backend)
        check_choice("dtype", self.dtype, "auto", "float32", "bfloat16")
        check_choice("device", self.device, "auto", "cpu", "cuda")
        check_kind("optimizer", self.optimizer, OptimizerConfig)
        check_kind("megatron", self.megatron, MegatronEngineConfig)
        check_count("lora_rank", self.lora_rank, 0)
        check_count("seed", self.seed, 0)
        check_positive("temperature", self.temperature)
        if self.micro_batch_tokens is not None:
            check_count("micro_batch_tokens", self.micro_batch_tokens)
        if self.lora_alpha is not None:
            check_positive("lora_alpha", self.lora_alpha)
            if not self.lora_rank:
                raise ConfigError("lora_alpha needs lora_rank.")
        if not isinstance(self.lora_tokens, Sequence):
            raise ConfigError(f"lora_tokens must be a list of token ids, not {self.lora_tokens!r}.")
        for token in self.lora_tokens:
            check_count("Each of lora_tokens", token, 0)
        if self.lora_tokens and not self.lora_rank:
            raise ConfigError("lora_tokens needs lora_rank. Without LoRA, every token's embedding is trained.")
        check_range("lora_dropout", self.lora_dropout, below=1)
        for name in ("lora_targets", "lora_modules"):
            names = getattr(self, name)
            if not isinstance(names, list | tuple) or not all(isinstance(one, str) for one in names):
                raise ConfigError(f"{name} must be a list of modules' names, not {names!r}.")
        if not self.lora_rank and (self.lora_targets or self.lora_modules or self.lora_dropout):
            raise ConfigError("lora_targets, lora_modules and lora_dropout need lora_rank.")
        if self.optimizer is not None and self.optimizer.kind != "adamw":
            raise ConfigError(f"An engine's optimizer is AdamW, so it cannot take kind={self.optimizer.kind!r}.")


@dataclass(frozen=True)
class FinetuneSpec:
    """The length of a run, for its schedule.

    Attributes:
        total_train_epochs: The number of passes over the data.
        dataset_size: The number of rows in the data.
        train_batch_size: The number of rows in a step, over all workers.
    """

    total_train_epochs: int
    dataset_size: int
    train_batch_size: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_count(name, value)

    @property
    def total_train_steps(self) -> int:
        """The number of steps in the run. An epoch's last batch may be short."""
        return self.total_train_epochs * math.ceil(self.dataset_size / self.train_batch_size)
