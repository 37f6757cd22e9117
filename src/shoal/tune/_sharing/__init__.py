"""How a sweep's trials share one cluster."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.tune._sharing.broker import Allocation, Broker
else:
    __getattr__ = lazy_exports(__name__)
