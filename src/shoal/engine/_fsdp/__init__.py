"""The backend on FSDP2."""

from shoal.engine._fsdp.backend import FSDPBackend
from shoal.engine._fsdp.tensor_parallel import check_fsdp_model
