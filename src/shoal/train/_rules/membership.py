"""The rules of membership: when to ask for workers, which of them form the next group, and where its state is from."""

from shoal.train import _messages as m
from shoal.train._rules.actions import Acquire, Launch, Regroup
from shoal.train._rules.group_state import GroupState, Phase
from shoal.train._rules.saving import SaveRules
from shoal.train._rules.shard_holders import ShardsByWorker, assign_hand_overs, holders_of, shard_sources
from shoal.train._rules.worker_table import State, Worker


class MembershipRules:
    def __init__(self, group: GroupState, saves: SaveRules) -> None:
        self._group, self._table, self._saves = group, group.table, saves

    @property
    def needed(self) -> int:
        """The fewest workers, in all, with which the run can go on. 0 once it takes no new ones."""
        after_loop = self._group.phase is Phase.PLAIN and self._group.schedule is not None
        return 0 if after_loop or self._group.stopping else self._table.minimum

    @property
    def wanted(self) -> tuple[int, int]:
        """The fewest more workers that would be of use, and the most."""
        if not self.needed:
            return 0, 0
        have = len(self._table.staying())
        most = self._table.maximum if self._is_eager or self._may_grow else self._table.minimum
        return max(self._table.minimum - have, 1), max(most - have, 0)

    @property
    def _is_eager(self) -> bool:
        return self._group.phase is Phase.GATHERING or self._group.starved

    @property
    def _may_grow(self) -> bool:
        """A plain function only gains workers at a checkpoint, so one that never saves keeps its size."""
        return self._group.schedule is not None or self._group.has_checkpoint

    def advance(self, room: int) -> None:
        if self._saves_first():
            return
        group, table = self._group, self._table
        for worker in table.non_members():
            if worker.leave_by is not None and not worker.pending_saves:
                group.dismiss(worker)
        if group.phase is Phase.REGROUPING and not table.in_state(State.RUNNING, State.READY):
            group.phase = Phase.GATHERING
        request = self.needed and table.to_request(group.now, room, eager=self._is_eager, may_grow=self._may_grow)
        if request:
            group.actions.append(Acquire(*request))
        if group.phase is Phase.GATHERING:
            self._gather(launch=not request)
        elif group.phase is Phase.REGROUPING:
            self._regroup()
        if group.in_loop and not group.stopping:  # Newcomers run the function up to its loop, and wait there.
            for worker, placement in table.provisional_placements(table.in_state(State.IDLE)):
                worker.rank = None
                group.mark_entering(worker)
                group.actions.append(Launch({worker.name: m.Enter(None, placement)}, of_newcomer=True))

    def _saves_first(self) -> bool:
        """Workers that a loss made raise, as in an engine call in the loop's body, save before they start again."""
        group, members = self._group, list(self._table.members.values())
        if not (group.sharded and group.phase is Phase.REGROUPING):
            return False
        if not (raised := [one for one in self._table.in_state(State.IDLE) if one.raised_at == group.step]):
            return False
        if any(one.state is State.RUNNING for one in members):
            return True
        return not shard_sources(members) and self._saves.save_now(shard_sources([*members, *raised]))

    def _gather(self, *, launch: bool) -> None:
        """Once every worker is outside the function, have them all call it."""
        group, table = self._group, self._table
        if table.in_state(State.UNWINDING):
            return
        group.close()
        table.members = {}
        for worker in table.non_members():
            if worker.leave_by is not None:
                group.dismiss(worker)
        idle = table.in_state(State.IDLE)
        # Waiting for those that leave lets their replacements take part.
        if launch and len(idle) == len(table.workers) >= table.minimum:
            placements = group.begin(Phase.PLAIN if group.schedule is None else Phase.REGROUPING, idle, fill_gaps=True)
            for worker in idle:
                group.mark_entering(worker)
            messages = {name: m.Enter(group.generation, placement) for name, placement in placements.items()}
            group.actions.append(Launch(messages))

    def _regroup(self) -> None:
        """Once every member is between two steps, form the next group, without losing the only copy of the state."""
        group, table = self._group, self._table
        if any(worker.state is not State.READY for worker in table.members.values()):
            return
        group.close()
        ready, members = table.in_state(State.READY), list(table.members.values())
        staying = [worker for worker in ready if worker.leave_by is None]
        enough = len(next_group := table.largest_group(staying)) >= table.minimum
        keepers = set(next_group if enough else staying)
        sources, kept = shard_sources(members), shard_sources([worker for worker in members if worker in keepers])
        hands_over = bool(sources) and not kept and enough and group.sharded
        state_survives = bool(kept) or hands_over
        if sources and (group.starved or not state_survives):
            saving = self._saves.keep_trying(sources)
            if saving or group.stopping or not (state_survives or self._saves.is_stored):
                return  # Workers with notice stay for as long as they have the only copy.
        if group.sharded and not sources and any(worker.pending_saves for worker in ready):
            return  # The checkpoint that they are writing may yet be whole.
        if not sources and any(worker.outdated for worker in ready):
            group.interrupt_all()  # With no checkpoint, only the function can make the state that the run began with.
            return
        if hands_over:
            self._hand_over(sources, next_group)
            return
        for worker in ready:
            if worker.leave_by is not None:
                table.members.pop(worker.name, None)
                if not worker.pending_saves:
                    group.dismiss(worker)
        if enough:
            self._start_stepping(next_group, kept)

    def _hand_over(self, sources: ShardsByWorker, staying: list[Worker]) -> None:
        """Workers that are leaving first copy their shards to workers that stay, in a generation that takes no step."""
        group = self._group
        assigned, layout = assign_hand_overs(sources, staying), next(iter(sources)).shards.layout
        plans = {}
        for name, placement in group.begin(Phase.REGROUPING, dict.fromkeys([*staying, *sources])).items():
            shards = assigned.get(worker := self._table.members[name], [])
            plans[name] = m.Plan(
                group.generation, placement, receives=worker.outdated, layout=layout, hand_overs=shards
            )
        group.actions.append(Regroup(plans, restore=False))

    def _start_stepping(self, workers: list[Worker], sources: ShardsByWorker) -> None:
        """With no `sources`, the state comes from a checkpoint."""
        group, first = self._group, next(iter(sources), None)
        layout = None if first is None else first.shards.layout
        members = [worker for worker in workers if worker.name in self._table.members]
        holders = set(() if layout is None else holders_of(layout, members))
        placements = group.begin(Phase.STEPPING, workers)
        group.joining = set(placements)
        if group.ends_at is not None:  # The worker that asked for it may be gone.
            group.tell_members(m.Finish(group.ends_at))
        donor = None if len(holders) == len(workers) else 0 if first is None else first.rank
        ranks = [rank for rank, one in enumerate(self._table.members.values()) if one not in holders and rank != donor]
        receivers, receiving = ranks if sources and ranks and not group.sharded else None, set(ranks)
        in_order = list(self._table.members.values())
        origin = in_order[donor or 0].copied_from or in_order[donor or 0].name
        for rank in receivers or ():
            in_order[rank].copied_from = origin
        plans = {
            name: m.Plan(group.generation, placement, donor, placement.rank in receiving, receivers, layout=layout)
            for name, placement in placements.items()
        }
        group.actions.append(Regroup(plans, restore=not sources))
