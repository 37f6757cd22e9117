"""A model's sharded state and what is done with it, which is the same for FSDP and Megatron."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.engine._state.block_exchange import exchange
    from shoal.engine._state.checkpoint import Header, read_header, write_header, write_shard
    from shoal.engine._state.export import export_sharded, write_weights
    from shoal.engine._state.mesh import REPLICA, SHARD, TENSOR, Mesh
    from shoal.engine._state.passes import LossFn, MakePass, MicroBatch, Pass, ScoringPass, plan_passes, training_pass
    from shoal.engine._state.pretrained import Pretrained, replace_parameters
    from shoal.engine._state.rows import Batch, collate_rows
    from shoal.engine._state.saving import load_state, save_state
    from shoal.engine._state.sharded import Backend, ShardedModel
    from shoal.engine._state.stepper import ShardedStepper
else:
    __getattr__ = lazy_exports(__name__)
