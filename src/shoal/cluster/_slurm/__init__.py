"""Many machines, through the Slurm job that this process is in.

Each job runs one agent on each of its nodes, as a job step. The agents introduce themselves to the driver, which is how
it learns of their CPUs and GPUs, and is also how a further job's nodes join. Shoal deals out those resources itself.
"""

from shoal.cluster._slurm.cluster import SlurmCluster
from shoal.cluster._slurm.runtime import SlurmRuntime
