"""A model's sharded state and what is done with it, which is the same for FSDP and Megatron."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.engine._state.batches import Batch, engine_collator
    from shoal.engine._state.block_exchange import exchange
    from shoal.engine._state.checkpoints import (
        Header,
        open_weights,
        read_header,
        save_checkpoint,
        write_header,
        write_shard,
    )
    from shoal.engine._state.export_folder import ExportFolder
    from shoal.engine._state.mesh import REPLICA, SHARD, TENSOR, Mesh
    from shoal.engine._state.passes import LossFn, Pass, idle_pass
    from shoal.engine._state.pretrained import Pretrained, replace_parameters
    from shoal.engine._state.shard_copies import NoRoom, ShardCopies
    from shoal.engine._state.sharded_state import ShardedState
else:
    __getattr__ = lazy_exports(__name__)
