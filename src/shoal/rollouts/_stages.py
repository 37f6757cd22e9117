"""In the driver: starts the sample queue, and plans the processes that sample and score beside the workers."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shoal._supervision import pickled
from shoal.cluster import Cluster
from shoal.errors import QueueClosedError, RowsLostError, TrainingFailedError
from shoal.queue import SampleQueue
from shoal.rollouts import _reward_stage, _vllm
from shoal.rollouts._settings import REWARD, SAMPLER, SAMPLER_ADVICE, RolloutSettings
from shoal.rollouts._user_code import folders_of
from shoal.train import StageWork

_ROOM_FOR_SAMPLES, _MOST_BYTES = 16 << 30, 1 << 40  # The queue takes memory only as it is needed.
_QUEUE_LOST = "The run's sample queue was lost. The same command resumes the run."


class Stages(NamedTuple):
    """The settings with the queue's address, the processes to start, and the files that they need by folder."""

    settings: RolloutSettings
    work: tuple[StageWork, ...]
    inputs: dict[str, list[str]]
    queue_error: Callable[[], QueueClosedError | None]


@contextlib.contextmanager
def start_stages(settings: RolloutSettings, cluster: Cluster, model_bytes: int) -> Iterator[Stages]:
    """The queue runs until the block ends."""
    if settings.config.sampler_url:
        _vllm.check_given_servers(settings)
    # Two versions of the weights are there at a time, in float32 even if the model's files have half that precision.
    capacity = min(_ROOM_FOR_SAMPLES + 4 * model_bytes, _MOST_BYTES)
    # The queue goes on the driver's node, whose loss ends the run anyway.
    (slot,) = cluster.runtime.place([None])
    cluster.runtime.stop(slot)
    # Leases need no timeout, since the trainer notices a frozen process and kills it.
    with SampleQueue.start(1, capacity, cluster, node=slot.node, lease_timeout_s=None, max_attempts=None) as queue:
        settings = dataclasses.replace(settings, queue=queue.address)
        if settings.config.sampler_url:
            _vllm.offer_given_servers(settings)
        scoring = pickled("reward stage", (_reward_stage.serve, (settings,)))
        work = [StageWork(REWARD, scoring, settings.config.reward_workers, {}, "Lower --reward-workers.")]
        if settings.config.samplers:
            sampling = pickled("sampling stage", (_serve_samples, (settings,)))
            needs = {"GPU" if settings.config.device == "cuda" else "CPU": 1.0} if settings.samplers_compute else {}
            work.insert(0, StageWork(SAMPLER, sampling, settings.config.samplers, needs, SAMPLER_ADVICE))
        folders = folders_of([*settings.rewards, *settings.episode_code])
        code = {str(one): [path.name for path in sorted(one.glob("*.py")) if path.is_file()] for one in folders}
        try:
            yield Stages(settings, tuple(work), code, lambda: QueueClosedError(_QUEUE_LOST) if queue.failure else None)
        except TrainingFailedError as error:
            # The queue's own advice is for those who run one themselves.
            if error.error_type in (QueueClosedError.__name__, RowsLostError.__name__):
                error.error_message = _QUEUE_LOST
            raise


def _serve_samples(settings: RolloutSettings) -> None:
    from shoal.rollouts._sampling_stage import serve  # It imports the model's code, which the driver does without.

    serve(settings)
