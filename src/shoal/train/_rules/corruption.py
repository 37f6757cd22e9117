"""The rules of corruption: what is done about a worker whose state differs, or that computes a NaN by itself."""

import math
from collections.abc import Mapping

from shoal._supervision import Failure
from shoal.train import _messages as m
from shoal.train._rules.failures import FailureRules
from shoal.train._rules.group_state import GroupState
from shoal.train._rules.replicas import all_equal, compare
from shoal.train._rules.worker_table import Worker

_STEPS_BETWEEN_ALIGNMENTS = 500
_REPAIRS_IN_A_ROW, _CALM_STEPS = 4, 5
_SAME_ON_ALL = "The loop's body and the model's forward pass must change the weights in the same way on every worker."


class CorruptionRules:
    def __init__(self, group: GroupState, failures: FailureRules) -> None:
        self._group, self._table, self._failures = group, group.table, failures
        self._aligned_at = self._repaired_at = -math.inf  # steps
        self._repairs = 0  # in a row
        self._is_comparing = True

    def accept(self, checksums: Mapping[str, m.Checksum], *, may_align: bool) -> bool:
        """Whether the members may go on from their states. If not, they are asked for more, or the group is aborted.

        With `may_align`, workers that have drifted may be marked as `outdated`, for the caller to regroup.
        """
        group, members = self._group, self._table.members
        if not self._is_comparing or all_equal(checksums):
            return True
        if any(one.self_written for one in checksums.values()):
            text = (
                "The model's forward pass writes to its weights, as Embedding(max_norm=...) does. So they differ "
                "between workers, and are compared no more. To keep them equal, do that in the loop's body instead."
            )
            group.log("replicas_differ", text, warning=True, cause="drift", lost_s=0)
            self._is_comparing = False
            return True
        if any(one.sums is None for one in checksums.values()):
            group.tell_members(m.Measure())
            return False
        copied_from = {name: one.copied_from for name, one in members.items() if one.copied_from}
        found = compare({name: checksums[name] for name in members if name in checksums}, copied_from)
        if not (found.corrupt or found.undecided):
            if may_align and group.step - self._aligned_at >= _STEPS_BETWEEN_ALIGNMENTS:
                self._align([members[name] for name in found.drifted])
            return True
        self._repairs = 1 + self._repairs * (group.step - self._repaired_at <= _CALM_STEPS)
        self._repaired_at = group.step
        self._repair([members[name] for name in found.corrupt], [members[name] for name in found.undecided])
        if self._repairs > _REPAIRS_IN_A_ROW:
            text = f"The workers' weights differ again after each repair. {_SAME_ON_ALL} If they do, a node is faulty."
            group.fail(Failure("corrupt", text))
        return False

    def computed_nan(self, worker: Worker, nan: m.ComputedNaN) -> None:
        text = f"{worker} computed a NaN or an infinity, and other workers did not, from the same samples."
        self._group.log("nan_recomputed", text, worker, warning=True, cause="nan", lost_s=round(nan.lost_s, 4))
        self._blame(worker, twice=nan.lasts)

    def _align(self, drifted: list[Worker]) -> None:
        if self._aligned_at < 0:
            text = (
                "The workers' weights differ by rounding, as they may on unlike processors. They are made equal again "
                f"every {_STEPS_BETWEEN_ALIGNMENTS} steps."
            )
            self._group.log("replicas_differ", text, cause="drift")
        self._aligned_at = self._group.step
        for worker in drifted:
            worker.disown_state()

    def _repair(self, corrupt: list[Worker], undecided: list[Worker]) -> None:
        group = self._group
        for worker in (*corrupt, *undecided):
            worker.disown_state()
        group.abort(differs=True)
        if undecided:
            text = (
                f"The weights of {' and '.join(map(str, undecided))} differ, and no majority says which are right. The "
                f"run goes back to its last checkpoint. {_SAME_ON_ALL}"
            )
            group.log("replicas_differ", text, warning=True, cause="corrupt")
        for worker in undecided if self._repairs > 1 else ():  # One of them may be lastingly wrong.
            self._failures.evict(worker, Failure("corrupt", "was evicted, since it or its replica computes wrongly"))
        for worker in corrupt:
            text = f"The weights of {worker} differ from its replicas'. It takes theirs, and its work is redone."
            group.log("worker_corrupt", text, worker, warning=True, cause="corrupt")
            self._blame(worker)

    def _blame(self, worker: Worker, *, twice: bool = False) -> None:
        """Once may be chance. Weights that are NaN show twice in one step, which counts as once."""
        fault = self._group.generation, self._group.step
        if twice or worker.faulty_at not in (None, fault):
            self._failures.evict(worker, Failure("corrupt", "was evicted for computing wrongly a second time"))
        worker.faulty_at = fault
