"""A trial's process, and the sweep's view of it."""

from shoal.tune._trials.context import TuneContext, TuneReportCallback, get_context
from shoal.tune._trials.processes import TRIAL_MODULE, Attempt, TrialProcesses
from shoal.tune._trials.shared_folders import SharedFolders
from shoal.tune._trials.trial import Retrying, Trial
