"""A trial's process, and the sweep's view of it."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.tune._trials.context import TuneContext, TuneReportCallback, get_context
    from shoal.tune._trials.processes import TRIAL_MODULE, TrialProcesses
    from shoal.tune._trials.trial import Attempt, Trial
else:
    __getattr__ = lazy_exports(__name__)
