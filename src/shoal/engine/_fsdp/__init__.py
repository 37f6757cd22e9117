"""The engine on FSDP2."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.engine._fsdp.engine import FSDPEngine
else:
    __getattr__ = lazy_exports(__name__)
