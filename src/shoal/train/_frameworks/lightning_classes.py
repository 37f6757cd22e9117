"""Makes Shoal's classes into Lightning's, and guards each Lightning `Trainer` that is made in a worker."""

from typing import Any

from shoal._base import lightning_packages, with_lightning_base
from shoal.errors import UsageError
from shoal.train._frameworks.versions import check_version
from shoal.train._worker import current_call


def in_lightning(ours: type, base: str) -> Any:
    """A new object of `ours` that is also of a class of Lightning's. Of its two packages, `lightning` goes first."""
    package = lightning_packages("shoal.train.lightning needs Lightning. Run: pip install lightning")[0]
    check_version(package.__name__.partition(".")[0], package.__version__, "2.6", "3")
    return object.__new__(with_lightning_base(ours, base, (package,)))


def leave_sigterm_to_shoal(trainer: Any) -> None:
    """At SIGTERM Lightning exits as if it had finished. To Shoal it is a notice, after which the others go on."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # noqa: SLF001


def guards() -> list[Any]:
    """Lightning calls this entry point for each `Trainer`, and adds the callbacks that it returns."""
    if current_call() is None:
        return []
    return [with_lightning_base(ShoalGuard, "callbacks.Callback", lightning_packages(""))()]


class ShoalGuard:
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        leave_sigterm_to_shoal(trainer)
        call = current_call()
        if stage == "fit" and call and call.torch_config and trainer.world_size != call.placement.world_size:
            raise UsageError(
                f"Lightning has not joined the {call.placement.world_size} workers, so each would train a model of its "
                "own. Give its Trainer strategy=shoal.train.lightning.ShoalDDPStrategy(). If separate models are "
                "meant, use DataParallelTrainer in place of TorchTrainer."
            )
