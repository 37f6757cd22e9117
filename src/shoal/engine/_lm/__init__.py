"""Causal language models: loading, packing, the loss and export.

The names load on first use, so that a driver can ask for `preload_modules` without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from shoal.engine._lm.preload import preload_modules

if TYPE_CHECKING:
    from shoal.engine._lm.loss import TargetLoss
    from shoal.engine._lm.model import export_model, load_model
    from shoal.engine._lm.packing import PackedRows, pack
else:
    _MODULES = {
        "PackedRows": "packing",
        "TargetLoss": "loss",
        "export_model": "model",
        "load_model": "model",
        "pack": "packing",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


__all__ = ["PackedRows", "TargetLoss", "export_model", "load_model", "pack", "preload_modules"]
