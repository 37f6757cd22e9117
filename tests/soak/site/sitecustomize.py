"""Python runs this as each of a soak's processes starts. It lets the soak make one hang, lag or compute wrongly.

The soak writes an order into a file that is named for the process, and sends SIGUSR1.
"""

import os
import random
import signal
import time
from pathlib import Path

from shoal._base import this_process
from shoal._base.fault_points import fault_hooks
from shoal._supervision import watchdog

# The same rule as in a real run, on a shorter scale.
watchdog._SHORTEST_LIMIT_S, watchdog._MARGIN, watchdog._START_UP_FACTOR = 3.0, 2, 4  # noqa: SLF001


def hang():
    time.sleep(10_000)


def lag():
    until = time.monotonic() + 3
    fault_hooks["micro_batch"] = lambda _: time.sleep(0.15 * (time.monotonic() < until))


def _once_among_replicas(point, harm):
    """A worker that is alone has nobody to be checked against."""

    def hook(stepper):
        del fault_hooks[point]
        if hasattr(stepper, "state") and this_process.call.placement.world_size > 1:
            harm(random.SystemRandom().choice([one for one in stepper.state.parameters if one.requires_grad]))

    fault_hooks[point] = hook


def compute_nan():
    def harm(weight):
        handle = weight.register_hook(lambda gradient: handle.remove() or gradient * float("nan"))
        fault_hooks["reduced"] = fault_hooks["broken"] = lambda *_: handle.remove()

    _once_among_replicas("micro_batch", harm)


def flip_a_bit():
    def harm(weight):
        import torch

        bits, place = weight.data.view(-1).view(torch.int32), random.SystemRandom().randrange(weight.numel())
        bits[place] ^= 1 << 21

        def mend_unless_found():
            """The other worker was lost before it had voted."""
            del fault_hooks["broken"]
            if not this_process.call.controller.has_differed:
                bits[place] ^= 1 << 21

        fault_hooks["broken"] = mend_unless_found

    _once_among_replicas("reduced", harm)


def _obey(*_):
    order = Path(os.environ["SOAK_ORDERS"], str(os.getpid()))
    name = order.read_text()
    order.unlink()
    globals()[name]()


signal.signal(signal.SIGUSR1, _obey)
