"""How a model is laid out over workers, and the strings that say so."""

import dataclasses
import math
import re
from dataclasses import dataclass
from importlib.util import find_spec

from shoal._base import check_count
from shoal.errors import ConfigError

_FIELDS = {"d": "data_parallel_size", "p": "pipeline_parallel_size", "t": "tensor_parallel_size", "r": "replicas"}
_ENGINES = ("fsdp", "megatron")
_MOST_WORKERS = 1 << 20
_GRAMMAR = (
    "Write fsdp: or megatron:, then sizes: d for data, t for tensor and p for pipeline parallelism, and r for "
    "FSDP's replicas, as in fsdp:d4t2 or megatron:d2p2t2."
)


@dataclass(frozen=True)
class ParallelStrategy:
    """The sizes of a layout. It takes d * p * t workers.

    Attributes:
        data_parallel_size: d, the number of groups that compute different rows.
        pipeline_parallel_size: p, the number of stages that the layers are divided among.
        tensor_parallel_size: t, the number of workers that share each layer.
        replicas: r, the number of whole copies of the state among the d groups. Above 1 is FSDP's hybrid sharding.
    """

    data_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    tensor_parallel_size: int = 1
    replicas: int = 1

    def __post_init__(self) -> None:
        for letter, name in _FIELDS.items():
            check_count(f"{name} ({letter})", getattr(self, name))
        if self.world_size > _MOST_WORKERS:
            raise ConfigError(f"The layout {self} takes {self.world_size:,} workers. The limit is {_MOST_WORKERS:,}.")
        if self.data_parallel_size % self.replicas:
            fits = _divisors_text("r", self.data_parallel_size)
            raise ConfigError(f"In the layout {self}, r must divide d, since each replica has d/r shards. Use {fits}.")

    @property
    def model_parallel_size(self) -> int:
        """The number of workers that compute the same rows: p * t."""
        return self.pipeline_parallel_size * self.tensor_parallel_size

    @property
    def world_size(self) -> int:
        """The number of workers in all."""
        return self.data_parallel_size * self.model_parallel_size

    def __str__(self) -> str:
        sizes = {letter: getattr(self, name) for letter, name in _FIELDS.items()}
        return "".join(f"{letter}{size}" for letter, size in sizes.items() if size > 1) or "d1"


@dataclass(frozen=True)
class ModelAllocation:
    """An engine and its layout, as a string such as `fsdp:d4t2` gives them.

    Attributes:
        backend: "fsdp" or "megatron".
        parallel: The layout.
    """

    backend: str
    parallel: ParallelStrategy

    @classmethod
    def from_str(cls, text: str) -> "ModelAllocation":
        """Reads `fsdp:d4t2`, `megatron:d2p2t2` and the like. A size that is left out is 1."""
        shown = repr(text) if len(repr(text)) < 60 else f"{repr(text)[:56]}..."
        if not isinstance(text, str) or not (
            found := re.fullmatch(r"([a-z]+)(?::((?:[a-z][0-9]{1,7}){1,8}))?", text.strip().lower())
        ):
            raise ConfigError(f"{shown} is not an allocation. {_GRAMMAR}")
        if found[1] not in _ENGINES:
            raise ConfigError(f"The allocation {shown} names no engine of Shoal's. {_GRAMMAR}")
        sizes: dict[str, int] = {}
        for letter, size in re.findall("([a-z])([0-9]+)", found[2] or ""):
            if letter not in _FIELDS or _FIELDS[letter] in sizes:
                fault = "twice" if letter in _FIELDS else "which is no size of Shoal's"
                raise ConfigError(f"The allocation {shown} has {letter}, {fault}. {_GRAMMAR}")
            sizes[_FIELDS[letter]] = int(size)
        parallel = ParallelStrategy(**sizes)
        check_supported(found[1], parallel)
        return cls(found[1], parallel)

    def __str__(self) -> str:
        return f"{self.backend}:{self.parallel}"


def worker_modules(allocation: str) -> tuple[str, ...]:
    """The modules that a fork server should import for workers that will build this engine."""
    # Megatron imports TransformerEngine if it can, which starts CUDA.
    has_megatron = ModelAllocation.from_str(allocation).backend == "megatron" and not find_spec("transformer_engine")
    return "shoal.engine._stepper", *(["shoal.engine._megatron.backend"] if has_megatron else [])


def check_supported(engine: str, layout: ParallelStrategy) -> None:
    if engine == "fsdp" and layout.pipeline_parallel_size > 1:
        flat = dataclasses.replace(
            layout, data_parallel_size=layout.world_size // layout.tensor_parallel_size, pipeline_parallel_size=1
        )
        raise ConfigError(f"FSDP has no pipeline parallelism. Use fsdp:{flat}, or the Megatron engine.")
    if engine == "megatron" and layout.replicas > 1:
        raise ConfigError(f"Megatron keeps one copy of the optimizer's state. Leave r out of {layout}, or use FSDP.")


def resized(layout: ParallelStrategy, workers: int) -> ParallelStrategy:
    """The layout with d set to suit the workers, and as many of its replicas as divide that."""
    data, spare = divmod(workers, layout.model_parallel_size)
    if spare:
        raise ConfigError(
            f"The layout {layout} needs a multiple of {layout.model_parallel_size} workers, and has {workers}. "
            f"Use {(data + 1) * layout.model_parallel_size} of them, or the layout d{workers}."
        )
    replicas = max(count for count in range(1, layout.replicas + 1) if data % count == 0)
    return dataclasses.replace(layout, data_parallel_size=data, replicas=replicas)


def _divisors_text(letter: str, number: int) -> str:
    *others, last = (f"{letter}{size}" for size in range(1, number + 1) if number % size == 0)
    return f"{', '.join(others)} or {last}" if others else last


def check_divides(letter: str, size: int, counts: dict[str, int]) -> None:
    """Refuse a size that does not divide all of `counts`, such as {"layers": 28}."""
    if (common := math.gcd(*counts.values())) % size:
        parts = " and ".join(f"{count} {name}" for name, count in counts.items())
        raise ConfigError(
            f"{letter}{size} does not divide the model's {parts}. Use {_divisors_text(letter, common)}, "
            "and give d the other workers."
        )
