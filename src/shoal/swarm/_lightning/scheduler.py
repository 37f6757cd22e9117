"""Learning rates that follow the swarm."""

from typing import Any


class HiveMindScheduler:
    """Makes a scheduler step once for each of the swarm's epochs, however often it is called.

    Args:
        optimizer: The `hivemind.Optimizer`.
        scheduler: A torch scheduler, whose attributes can be read through this one.
    """

    def __init__(self, optimizer: Any, scheduler: Any) -> None:
        self.scheduler, self._swarm = scheduler, optimizer
        self._stepped_at = optimizer.local_epoch

    def step(self, metrics: Any = None) -> None:
        """Catch up with the swarm's epoch. Only `ReduceLROnPlateau` takes `metrics`."""
        swarm, scheduler = self._swarm, self.scheduler
        if scheduler is swarm.state_averager.scheduler:  # hivemind steps it, in order with its delayed updates
            return
        if not hasattr(scheduler, "patience"):
            catch_up(scheduler, swarm.local_epoch)
        elif metrics is not None and swarm.local_epoch > self._stepped_at:  # ReduceLROnPlateau
            self._stepped_at = swarm.local_epoch
            scheduler.step(metrics)
        if scheduler.optimizer is not swarm.opt:  # hivemind has built an optimizer of its own
            for ours, theirs in zip(scheduler.optimizer.param_groups, swarm.opt.param_groups, strict=True):
                theirs.update({name: value for name, value in ours.items() if name != "params"})

    def __getattr__(self, name: str) -> Any:
        if name == "scheduler":  # as while it is unpickled
            raise AttributeError(name)
        return getattr(self.scheduler, name)


def catch_up(scheduler: Any, epoch: int) -> None:
    if scheduler.last_epoch < epoch:
        # A peer's state brings the rates of its epoch, which a scheduler that multiplies would lower again.
        for group, rate in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
            group["lr"] = rate
    for _ in range(scheduler.last_epoch, epoch):
        scheduler.step()
