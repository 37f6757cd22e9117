"""The rules of saving: when a loop saves, and whether a run that ends has stored its work."""

import math

import msgspec

from shoal._supervision import failure_from
from shoal.errors import CheckpointError
from shoal.train import _messages as m
from shoal.train._rules.actions import End, Send
from shoal.train._rules.group_state import GroupState, Phase
from shoal.train._rules.shard_holders import ShardsByWorker, shard_sources
from shoal.train._rules.worker_table import State, Worker

_RETRY_S = 30.0  # between saves that fail while the run waits for workers
_STEP_GRACE_S = 0.5  # After a notice, the step under way has this long to commit before the last one is saved.


class SaveRules:
    def __init__(self, group: GroupState) -> None:
        self._group = group
        self.nothing_to_save = False
        """The state was lost before the run began to end, so that does not count as a failed save."""
        self.write_error: str | None = None
        """Why a worker has given up on a write since the last reported checkpoint."""
        self.restored(0)

    @property
    def is_stored(self) -> bool:
        """Whether the last committed step is in a checkpoint."""
        return self._saved_step >= self._group.step

    def restored(self, step: int) -> None:
        """The loop goes on from its checkpoint of this step."""
        self._group.step = self._saved_step = step
        self._ordered_at, self._retry_at = self._group.now, -math.inf
        self._failed: dict[int, str] = {}  # the steps that could not be saved, and why
        self._not_finite_at: int | None = None
        self._urgent_step = step

    def published(self, step: int) -> None:
        """The loop's checkpoint of this step is stored."""
        self._saved_step = max(self._saved_step, step)

    def failed(self, step: int, error: str) -> None:
        """The loop's checkpoint of this step could not be stored, and whoever wrote it has given up."""
        self._failed[step] = error

    def heard(self, worker: Worker, message: m.Saved | m.Retrying) -> None:
        worker.retrying = isinstance(message, m.Retrying) and not message.gave_up
        if isinstance(message, m.Saved):
            worker.pending_saves = max(worker.pending_saves - 1, 0)
            if message.not_finite:
                self._not_finite_at = message.step
        elif message.gave_up:
            self.write_error = message.text
        else:
            self._group.log("checkpoint_failed", message.text, worker, warning=True)

    def is_due(self, schedule: m.Schedule) -> bool:
        step, every, minutes = self._group.step, schedule.checkpoint_every, schedule.checkpoint_minutes
        return step < schedule.total_steps and (  # The loop's end has a checkpoint of its own.
            self._group.save_owed
            or (every is not None and step % every == 0)
            or (minutes is not None and self._group.now - self._ordered_at >= minutes * 60)
        )

    def ordered(self, writers: ShardsByWorker) -> None:
        """These workers are being told to save."""
        for writer in writers:
            writer.pending_saves, writer.watchdog.progress.at = writer.pending_saves + 1, self._group.now
        self._ordered_at, self._group.save_owed = self._group.now, False

    def save_now(self, writers: ShardsByWorker) -> bool:
        """Have the last step saved, unless it is stored or its save has failed. Returns whether a save is under way."""
        if any(worker.pending_saves for worker in self._group.table.in_state(State.READY, State.IDLE)):
            return True
        if not writers or self.is_stored or self._group.step in self._failed:
            return False
        self.ordered(writers)
        self._group.actions += [Send(worker.name, m.Save(shards)) for worker, shards in writers.items()]
        return True

    def check_notices(self) -> None:
        """If all who hold the state are about to go, they save it as they compute, since the step may outlast them."""
        group, members = self._group, self._group.table.members.values()
        if not group.in_loop or self.is_stored or self._urgent_step == group.step:
            return
        if group.sharded and (group.joining or group.phase is not Phase.STEPPING):  # The shards may be on the move.
            return
        noticed = [one for one in members if one.leave_by is not None and one.leave_by < math.inf]
        due = (one.noticed_at + min(_STEP_GRACE_S, ((one.leave_by or 0) - one.noticed_at) / 4) for one in noticed)
        is_stop_due = group.now >= group.stop_asked_at + _STEP_GRACE_S
        if not is_stop_due and group.now < min(due, default=math.inf):
            return
        if not is_stop_due and shard_sources([one for one in members if one.leave_by is None]):
            return
        writers = shard_sources(list(members))
        if any(one.state is State.RUNNING for one in writers) and not any(one.pending_saves for one in members):
            self._urgent_step = group.step
            self.save_now(writers)

    def keep_trying(self, writers: ShardsByWorker) -> bool:
        """As `save_now`, for a run that cannot take a step. A save that fails is ordered again after a pause."""
        group, step = self._group, self._group.step
        if step == self._not_finite_at and step in self._failed:
            group.fail(failure_from(CheckpointError(self._failed[step])))
        elif self._failed.pop(step, None) is not None:
            self._retry_at = group.now + _RETRY_S
            text = (
                f"Only the workers hold the steps after {self._saved_step}. The run waits, and tries to save them "
                f"every {_RETRY_S:g} s."
            )
            group.log("waiting", text, warning=True)
        return group.now >= self._retry_at and self.save_now(writers)

    def checked_end(self, end: End) -> End:
        """A run has finished or stopped only if its work is stored. Otherwise it has failed."""
        step, error = self._group.step, None
        if not self.is_stored:
            why = self._failed.get(step, "No worker could give the whole state.")
            text = f"The steps after {self._saved_step} could not be saved, and a resume will replay them. {why}"
            self._group.log("checkpoint_failed", text, warning=True)
            end = msgspec.structs.replace(end, saved=text)
            error = text if step in self._failed or not self.nothing_to_save else None
        elif step:
            end = msgspec.structs.replace(end, saved=f"Step {step} is saved, and a resume goes on from there.")
        elif end.state == "stopped":
            error = self.write_error
        if error is not None and end.state != "failed":
            return End("failed", "The last save failed.", failure_from(CheckpointError(error)))
        return end
