"""Starting and watching the processes that run a user's function, and deciding when too many have failed."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal._supervision.child_link import Boot, ChildLink
    from shoal._supervision.exceptions import Raised, describe_error
    from shoal._supervision.failure_budget import Failure, FailureBudget, failure_from, silence
    from shoal._supervision.process_log import Log, next_number
    from shoal._supervision.processes import WorkerProcesses, failure_of
    from shoal._supervision.user_function import Pickler, pickled, reseed, takes_config, unpickled, warm_modules
else:
    __getattr__ = lazy_exports(__name__)
