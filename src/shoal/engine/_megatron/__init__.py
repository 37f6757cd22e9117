"""The engine on megatron-core, which is imported only once one is built."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.engine._megatron.engine import MegatronEngine
else:
    __getattr__ = lazy_exports(__name__)
