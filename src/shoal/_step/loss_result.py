"""What a user's loss function returns, and how its further sums are added up over a step or an evaluation."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shoal._base import HostCopy
from shoal.errors import UsageError

Metrics = dict[str, float]


class LossResult(NamedTuple):
    """A micro-batch's summed loss, its weight, and the further sums that the loss function has returned."""

    loss: Tensor
    weight: float
    sums: dict[str, float | Tensor]

    def metrics(self) -> Metrics:
        """The sums as numbers. Call `read_results` first, or each of them waits for the GPU."""
        return {name: float(value) for name, value in self.sums.items()}


class Evaluation(NamedTuple):
    """The mean loss of some micro-batches, their total weight, and the totals of their further sums."""

    loss: float
    weight: float
    metrics: Metrics

    @classmethod
    def of_sums(cls, loss: float, weight: float, metrics: Metrics) -> "Evaluation":
        return cls(loss / weight if weight else math.nan, weight, metrics)


def checked_loss(result: Any, who: str = "loss_fn") -> LossResult:
    """`who` is what the errors call the loss function."""
    match result:
        case (Tensor() as loss, weight):
            sums: Mapping[Any, Any] = {}
        case (Tensor() as loss, weight, Mapping() as sums):
            pass
        case _:
            kinds = [type(one).__name__ for one in (result if isinstance(result, tuple | list) else [result])]
            raise UsageError(
                f"{who} must return (summed_loss, weight), or (summed_loss, weight, {{name: sum}}), where the first is "
                f"a tensor. It returned ({', '.join(kinds)}). For a mean over n items, return (mean * n, n)."
            )
    if loss.numel() != 1:
        raise UsageError(f"{who} returned a loss of shape {tuple(loss.shape)}. Return its sum.")
    if not 0 <= (weight := float(_number(who, "the weight", weight))) < math.inf:
        raise UsageError(f"{who} returned a weight of {weight}. It counts samples or tokens.")
    for name in sums:
        if not isinstance(name, str):
            raise UsageError(f"{who} cannot name a metric {name!r}. Use a string.")
    return LossResult(loss, weight, {name: _number(who, f"the metric {name!r}", one) for name, one in sums.items()})


def read_results(results: Sequence[LossResult], *others: Tensor) -> tuple[list[LossResult], list[Tensor]]:
    """The results and the `others` on the host, after one wait for the device."""
    values = [value for result in results for value in (result.loss, *result.sums.values())]
    copies = iter(HostCopy([*(value for value in values if isinstance(value, Tensor)), *others]).wait())

    def take(value: float | Tensor) -> float:
        return float(next(copies) if isinstance(value, Tensor) else value)

    read = [LossResult(next(copies), weight, {k: take(v) for k, v in sums.items()}) for _, weight, sums in results]
    return read, list(copies)


def total_metrics(parts: Iterable[Metrics]) -> Metrics:
    """Each name's total over the parts that have it. The order of the parts does not affect its bits."""
    by_name: dict[str, list[float]] = {}
    for part in parts:
        for name, value in part.items():
            by_name.setdefault(name, []).append(value)
    return {name: _total(values) for name, values in sorted(by_name.items())}


def _total(values: list[float]) -> float:
    not_finite = [value for value in values if not math.isfinite(value)]  # `fsum` refuses infinities of both signs
    return sum(not_finite) if not_finite else math.fsum(values)


def _number(who: str, what: str, value: Any) -> float | Tensor:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach()
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"{who} must return one number as {what}, not {value!r:.200}. Return its sum.") from None
