"""One training step: the protocol between the loop and a model, and the stepper for a replicated model."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal._step.checksums import checksum_of, measure
    from shoal._step.device import HeapWatch, current_platform
    from shoal._step.loopback import environment_variable, gloo_on_loopback
    from shoal._step.loss_result import Evaluation, LossResult, Metrics, checked_loss, read_results, total_metrics
    from shoal._step.lr_schedule import WarmupDecay, learning_rate, warm_up_again
    from shoal._step.micro_batches import split_by_tokens
    from shoal._step.offload import Transfer, make_offload_buffer, memory_saver
    from shoal._step.optimizer import make_optimizer
    from shoal._step.optimizer_config import OptimizerConfig
    from shoal._step.process_groups import (
        EngineGroup,
        StandaloneEngineGroup,
        current_trainer,
        failing_together,
        gather,
        launched_size,
    )
    from shoal._step.protocol import (
        NO_GRADIENTS,
        Assignment,
        Contribution,
        DataParallelRanks,
        Gradients,
        Group,
        GroupBroken,
        GroupOfOne,
        Stepper,
        StepwideLoss,
    )
    from shoal._step.replicated import ReplicatedStepper
    from shoal._step.replicated_state import ReplicatedState, Scheduler
    from shoal._step.shard_blocks import WEIGHTS, Block, Region, Shard, by_name, flat_range
    from shoal._step.user_state import UserState
else:
    __getattr__ = lazy_exports(__name__)
