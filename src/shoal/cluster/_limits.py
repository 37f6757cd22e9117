"""Refuses a request that the cluster can never meet, before a recipe has spent time on its data."""

from shoal.cluster._resources import Resources, format_resources
from shoal.cluster._runtime import Runtime
from shoal.cluster._slurm import SlurmRuntime
from shoal.errors import ClusterError


def check_can_hold(runtime: Runtime, resources: Resources, count: int) -> None:
    """Only a Slurm job and an autoscaler have limits that are known. Any other cluster may yet be given nodes."""
    if isinstance(runtime, SlurmRuntime):
        runtime.check_can_hold(resources, count)
    elif (autoscaler := runtime.autoscaler()) and (why := autoscaler.why_never(resources, count, runtime.nodes())):
        raise ClusterError(f"The run needs at least {count} x {format_resources(resources)}. {why}.")
