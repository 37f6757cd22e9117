"""The controller's decisions. They take events and return actions, and use no clock, socket or file."""

from shoal.train._rules.actions import Acquire, Action, Close, End, Kill, Launch, Log, Regroup, Reject, Send
from shoal.train._rules.coordinator import Coordinator
from shoal.train._rules.group_state import EXIT_GRACE_S, GroupState, Phase
from shoal.train._rules.recovery_timer import FAILURES, RecoveryTimer
from shoal.train._rules.report_ledger import Announce, Discard, Outcome, Publish, Refuse, ReportLedger, Retract, Round
from shoal.train._rules.saving import SaveRules
from shoal.train._rules.worker_table import WorkerTable
