"""What is done with a run's steps once they are stored: exporting one, and evaluating it or any other model."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.recipes._results.config import ChatConfig, EvalConfig, EvalSettings, ExportConfig
    from shoal.recipes._results.evaluating import evaluate_model
    from shoal.recipes._results.exporting import export_step
    from shoal.recipes._results.whole_model import usable_model
else:
    __getattr__ = lazy_exports(__name__)
