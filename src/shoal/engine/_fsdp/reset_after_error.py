"""Puts FSDP back in order after an exception in mid-step, such as running out of memory.

Left alone, it would add that step's partial gradients to the next, or never reduce any again. torch has no call for
this before 2.13, and the one there keeps the gradients.
"""

# ruff: noqa: SLF001

from collections.abc import Sequence
from typing import Any

from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState


def forget_step(units: Sequence[Any]) -> None:
    for unit in units:
        state = unit._get_fsdp_state()
        state._training_state = TrainingState.IDLE
        state._state_ctx.iter_forward_root = None
        state._state_ctx.post_backward_final_callback_queued = False
        if (group := state._fsdp_param_group) is None:
            continue
        group._training_state = TrainingState.IDLE
        group._partial_reduce_output = group._all_gather_result = None
        group._post_forward_indices.clear()
        group.comm_ctx.post_forward_order.clear()
        for parameter in group.fsdp_params:
            parameter.sharded_param.grad = parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
