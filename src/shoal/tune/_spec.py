"""Everything that describes a sweep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shoal._supervision import Pickler, pickled
from shoal.cluster import Cluster, default_cluster
from shoal.tune._config import RunConfig, TrialFunction, TuneConfig
from shoal.tune._same_sweep import ResumeCheck
from shoal.tune._search import Space


@dataclass
class SweepSpec:
    """`Tuner` and `shoal tune` each make one, and give it to `fit_sweep`."""

    trainable: TrialFunction
    space: Space
    tuning: TuneConfig
    config: RunConfig
    cluster: Cluster | None = None
    may_change: Sequence[str] = ()
    resume_errored: bool = False
    is_restored: bool = False
    """Whether the space was read from the directory, so that there is nothing to compare."""
    edit_resume_check: Callable[[ResumeCheck], None] | None = None
    """Called once the directory is locked, for a new sweep too, and before the function is sent to any trial."""

    def pickled(self, value: object) -> bytes:
        """If a trial's function refers to the sweep's cluster, it gets the trial's share of that cluster instead."""
        cluster = self.cluster

        class TrialPickler(Pickler):
            def reducer_override(self, value: object) -> Any:
                return (default_cluster, ()) if value is cluster is not None else super().reducer_override(value)

        return pickled("trial's function", value, TrialPickler)
