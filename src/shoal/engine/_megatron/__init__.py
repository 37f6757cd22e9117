"""The backend on megatron-core, which is imported only once a model is built."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports
from shoal.engine._megatron.supported_models import check_megatron_model

if TYPE_CHECKING:
    from shoal.engine._megatron.backend import MegatronBackend
else:
    __getattr__ = lazy_exports(__name__)
