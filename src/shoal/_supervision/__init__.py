"""Starting and watching the processes that run a user's function, and deciding when too many have failed."""

from shoal._supervision.child_link import Boot, ChildLink
from shoal._supervision.exceptions import Raised, describe_error
from shoal._supervision.failure_budget import Failure, FailureBudget, failure_from, failure_of
from shoal._supervision.node_health import NodeHealth, bad_node_fields, pause_after
from shoal._supervision.position import Position
from shoal._supervision.process_log import next_number
from shoal._supervision.pulse import ProcessorWatch, Pulse
from shoal._supervision.supervisor import KILL_WAIT_S, TICK_S, Process, Supervisor, as_sentence
from shoal._supervision.user_function import Pickler, pickled, reseed, takes_config, unpickled, warm_modules
from shoal._supervision.watchdog import HangLimit, LoneWatchdog, ProgressTimer, Watchdog
