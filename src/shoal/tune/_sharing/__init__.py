"""How a sweep's trials share one cluster."""

from shoal.tune._sharing.broker import Allocation, Broker
