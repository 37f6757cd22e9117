"""`ElasticLoop`, which makes each training step a transaction."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.train._loop.batch_source import BatchSource, Turn
    from shoal.train._loop.checkpoint_files import read_model_state
    from shoal.train._loop.elastic_loop import ElasticLoop
    from shoal.train._loop.hooks import LoopHook, StepBoundary
    from shoal.train._loop.randomness import deterministic_kernels, fixed_threads
    from shoal.train._loop.sample_order import SampleOrder
    from shoal.train._loop.step import Step
else:
    __getattr__ = lazy_exports(__name__)
