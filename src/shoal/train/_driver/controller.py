"""The driver's event loop. It passes events to the coordinator, and carries out the actions that it returns."""

import time
from collections.abc import Mapping

import msgspec

from shoal._base import allow_many_open, counted, write_atomically
from shoal._runs import FileServer, PublishedCheckpoint, Result, RunContext, RunDirectory, result_of
from shoal._supervision import KILL_WAIT_S, TICK_S, Failure, Supervisor, failure_from, failure_of
from shoal.cluster import Draining, Exited, Resources, Runtime, Started
from shoal.errors import ClusterError
from shoal.train import _messages as m
from shoal.train import _rules as rules
from shoal.train._config import RunConfig, ScalingConfig, resources_of, worker_range
from shoal.train._driver.failure_message import describe
from shoal.train._driver.process_pool import ProcessPool
from shoal.train._driver.rank_hooks import RankHooks
from shoal.train._driver.recorder import Recorder
from shoal.train._driver.rendezvous import Rendezvous
from shoal.train._driver.reports import Reports
from shoal.train._driver.stage import Stage
from shoal.train._driver.status_file import StatusFile
from shoal.train._driver.work import Work

_WORKERS_A_MS = 32
_REMINDER_S = 30.0


class Controller:
    def __init__(
        self, work: Work, runtime: Runtime, directory: RunDirectory, scaling: ScalingConfig, config: RunConfig
    ) -> None:
        self._work, self._directory, self._memory_advice = work, directory, work.memory_advice
        self._recorder = Recorder(directory, config, lambda: self._stop_requests > 1)
        self._store, self._log, failures = self._recorder.store, self._recorder.log, config.failure_config
        minimum, maximum = worker_range("num_workers", scaling.num_workers)
        self._table = rules.WorkerTable(minimum, maximum, scaling.elastic_resize_monitor_interval_s)
        has_checkpoint = self._store.latest(of_loop=False) is not None
        self._coordinator = rules.Coordinator(self._table, failures, has_checkpoint=has_checkpoint)
        self._coordinator.saves.restored(_step_of(self._store.latest(of_loop=True)))
        self._group = self._coordinator.group
        allow_many_open()
        self._supervisor: Supervisor[m.ToController] = Supervisor(
            runtime, m.ToController, failures, echo=config.echo_logs
        )
        self._send = self._supervisor.send
        self._workers = ProcessPool(self._supervisor, "worker", resources_of(scaling), work.preload, directory.logs)
        self._files = None
        if runtime.spans_machines:
            self._files = FileServer(directory, work.inputs, runtime.host, encrypt_bulk=runtime.encrypts_bulk)
        self._stages: dict[str, Stage] = {}
        for one in work.stages:
            pool = ProcessPool(self._supervisor, one.role, one.resources, work.preload, directory.logs)
            self._stages[one.role] = Stage(one, pool, self._job(one.function, one.resources), failures, self._recorder)
        self._hooks = RankHooks(self._recorder, RunContext(directory.location, config, scaling, work.config))
        self._reports = Reports(self._recorder, self._coordinator, self._send, self._hooks)
        self._status = StatusFile(self._group, self._workers, self._stages.values(), self._recorder)
        self._rendezvous, self._recovery = Rendezvous(), rules.RecoveryTimer(time.monotonic)
        self._stop_requests, self._remind_at, self._status_at = 0, 0.0, 0.0
        self._cluster_error: ClusterError | None = None  # It is raised once the run has saved.
        self._end: rules.End | None = None

    def request_stop(self) -> None:
        """Save and end; at the second call, just end. Safe in any thread, and in a signal handler."""
        self._stop_requests += 1
        if self._stop_requests > 1:
            self._directory.give_up()
        self._supervisor.wake()

    def run(self) -> Result:
        try:
            self._directory.tell = self._on_storage_event
            write_atomically(self._directory.control, msgspec.json.encode(self._supervisor.listener.address), 0o600)
            self._recorder.begin()
            self._log("run_started", f"The run is in {self._directory.location}.")
            self._loop()
        except BaseException as error:
            self._end = rules.End("failed", f"{type(error).__name__}: {error}")
            raise
        finally:
            self._shut_down()
        result = result_of(self._directory, self._status.status, self._recorder.history.rows)
        self._recorder.tell(lambda callback: callback.on_end(result))
        if (raised := self._recorder.callback_error or self._cluster_error) is not None:
            if self._end is not None and self._end.saved:
                raised.add_note(self._end.saved)
            raise raised
        return result

    def _loop(self) -> None:
        membership, claim, wait = self._coordinator.membership, self._workers.claim, 0.0
        while self._end is None:
            self._listen(wait)
            self._on_process_events()
            self._advance_stages()
            while not self._directory.pending_events.empty():
                self._log(*self._directory.pending_events.get())
            self._directory.check()
            self._check_stop()
            self._reports.settle(self._reports.ledger.advance(self._group.now))
            claim.avoid(*self._coordinator.failures.nodes_to_avoid())
            claim.want(*membership.wanted, minimum=membership.needed, unit=self._table.unit)
            actions = self._coordinator.advance(claim.room())
            for action in actions:
                self._act(action)
            self._reports.release_workers()
            kinds = set(map(type, actions))
            self._show_status(urgent=not kinds <= {rules.Send, rules.Acquire})
            wait = 0.0 if rules.Close in kinds else TICK_S

    def _listen(self, wait: float) -> None:
        """A turn of the loop looks at every worker, so a large run lets messages gather until one needs an answer."""
        until = time.monotonic() + len(self._table.workers) // _WORKERS_A_MS / 1000
        while True:
            messages = self._supervisor.receive(wait)
            self._group.now = self._supervisor.now
            for name, message in messages:
                if isinstance(message, m.Scale):
                    self._send(name, m.Proceed(self._rescale(message)))
                elif self._table.listens_to(name):
                    self._on_message(name, message)
                elif (stage := self._stage_of(name)) and name in stage.working:
                    stage.heard(name, message)
            if (wait := until - time.monotonic()) <= 0 or self._group.actions:
                return

    def _on_message(self, name: str, message: m.ToController) -> None:
        if isinstance(message, m.Ended) and message.error is not None:
            self._hooks.raised(name, self._table.workers[name].rank or 0, message.error)
        self._coordinator.heard(name, message)
        self._recovery.heard(name, message, self._group.progress.steady)
        rank = self._table.members[name].rank if name in self._table.members else None
        match message:
            case m.Vote() | m.Beat():
                pass
            case m.Report():
                self._reports.add(name, rank, message)
                if rank is not None and self._group.schedule is None:
                    self._log_recovery()
            case m.Hello():
                self._send(name, self._job(self._work.function, self._workers.resources))
            case m.StoreRequest():
                for asker, reply in self._rendezvous.handle(name, message):
                    self._send(asker, reply)
            case m.Staging() if rank is not None:
                self._reports.settle(self._reports.ledger.staging(rank))
            case m.Saved():
                self._recorder.save_loop(message, self._coordinator.saves)
            case m.Warn(event, text, is_warning):
                self._log(event, text, is_warning)
            case m.Samples(file, data):
                self._recorder.save_samples(file, data)
            case m.Amend(step, metrics):
                self._recorder.amend(step, metrics)
            case m.Halt(error):
                self._group.fail(Failure("raised", str(error), error))
            case m.Ended() if rank is not None and self._table.members[name].returned:
                self._reports.ledger.returned(rank)
                self._hooks.returned(rank)

    def _rescale(self, asked: m.Scale) -> str:
        """Returns the refusal, if there is one."""
        if asked.role:
            if asked.role not in self._stages:
                return f"This run has no {asked.role} processes. Stop it, and resume it with some."
            self._stages[asked.role].count = asked.maximum
            self._log("rescaled", f"The number of {asked.role} processes is now to be {asked.maximum}.")
        elif refusal := self._table.refusal(asked.minimum, asked.maximum):
            return refusal
        else:
            self._coordinator.rescale(asked.minimum, asked.maximum)
            least, most = self._table.minimum, self._table.maximum
            size = counted(most, "worker") if least == most else f"{least} to {most} workers"
            self._log("rescaled", f"Now asking for {size}.")
        return ""

    def _stage_of(self, name: str) -> Stage | None:
        return self._stages.get(name.rpartition("-")[0])

    def _on_process_events(self) -> None:
        for process, event in self._supervisor.events():
            name, node, stage = process.name, process.slot.node, self._stage_of(process.name)
            match event:
                case Started(pid):
                    kind = "stage_started" if stage else "worker_started"
                    self._log(kind, f"{name} started on {node}.", worker=name, node=node.id, pid=pid)
                case Draining() if stage:
                    stage.remove(name)
                case Draining(seconds):
                    self._coordinator.noticed(name, seconds)
                case Exited():
                    try:
                        failure = failure_of(event, (stage.work if stage else self._work).memory_advice)
                    except ClusterError as error:  # No new process can start, but the workers may have state to save.
                        failure, self._cluster_error = None, error
                        self._group.fail(failure_from(error))
                    (stage.remove if stage else self._coordinator.exited)(name, failure)

    def _advance_stages(self) -> None:
        for stage in self._stages.values():
            stage.advance(may_start=not self._group.stopping)
            if stage.failure is not None and not self._group.stopping:
                self._memory_advice = stage.work.memory_advice or self._memory_advice
                self._group.fail(*stage.failure)
            elif stage.waiting_for and stage.work.resources.keys() & self._workers.resources.keys():
                for worker in self._table.removable():  # It gets no time, since no step can end without the stage.
                    self._coordinator.noticed(worker.name, 0)
                    self._supervisor.kill(worker.name)
                    self._table.delay_replacements()
                    stage.expect_room()

    def _on_storage_event(self, event: str, text: str, warning: bool) -> None:
        self._directory.pending_events.put((event, text, warning))
        self._supervisor.wake()

    def _check_stop(self) -> None:
        if self._work.obstacle and self._coordinator.membership.needed and (error := self._work.obstacle()):
            self._group.fail(failure_from(error))
        if self._reports.error is not None:
            self._group.fail(failure_from(self._reports.error))
        if (self._stop_requests or self._recorder.callback_error) and not self._group.stopping:
            self._coordinator.stop()
            self._log("stopping", "Saving and stopping. A second signal stops at once.", True)
        if self._stop_requests > 1:
            self._end = rules.End("stopped")

    def _act(self, action: rules.Action) -> None:
        match action:
            case rules.Send(name, message):
                self._send(name, message)
                if isinstance(message, m.Commit):
                    self._log_recovery()
                self._recovery.sent(message)
            case rules.Kill(name):
                self._supervisor.kill(name)
            case rules.Acquire(at_least, at_most):
                self._acquire(at_least, at_most)
            case rules.Launch():
                self._launch(action)
            case rules.Regroup():
                self._regroup(action)
            case rules.Close(lost):
                self._reports.close_generation(lost)
                self._recorder.sweep(self._supervisor.processes)
            case rules.Reject():
                self._reports.reject_doubted()
            case rules.Log(event, text, warning, fields):
                self._log(event, text, warning, **{"step": self._status.step, **fields})
                self._recovery.logged(event, fields)
                if event == "worker_failed":
                    self._hooks.counted(fields["worker"])
                elif event == "worker_lost" and fields["rank"] is not None:
                    self._hooks.lost(fields["rank"], text)
            case rules.End(state):
                if action.failure is not None:
                    self._hooks.counted(action.failure.worker)
                error = None if state == "failed" else self._reports.error
                if error is None and state == "finished" and self._work.final_check:
                    error = self._work.final_check(self._recorder.history.rows)
                self._end = action if error is None else rules.End("failed", "Training failed.", failure_from(error))

    def _log_recovery(self) -> None:
        if (recovery := self._recovery.progressed()) is not None:
            self._log("recovered", str(recovery), step=self._status.step, **msgspec.structs.asdict(recovery))

    def _acquire(self, at_least: int, at_most: int) -> None:
        if started := self._workers.start(at_least, at_most):
            self._coordinator.added([(one.name, one.slot.node.id, one.watchdog) for one in started])
        elif self._workers.claim.obstacle() or not self._workers.claim.arriving():
            self._coordinator.refused()
        if not self._group.starved:
            self._remind_at = 0.0
        elif self._group.now >= self._remind_at:
            self._remind_at = self._group.now + _REMINDER_S
            self._log("waiting", f"Waiting for {self._status.waiting_for()}.", True)

    def _launch(self, launch: rules.Launch) -> None:
        stored = self._store.in_use = self._store.latest_intact(of_loop=False)
        if not launch.of_newcomer:
            self._reports.function_entered()
            source = "" if stored is None else f" from {stored.path.name}"
            self._begin_generation("group_started", f"Calling the function{source}")
        self._dispatch(launch.messages, stored)

    def _regroup(self, regroup: rules.Regroup) -> None:
        stored, source = None, "live state"
        if regroup.restore:
            stored = self._store.latest_intact(of_loop=True)
            source = "the start" if stored is None else stored.path.name
            self._recorder.rewind(stored)
            self._recovery.rewound(max(self._group.step - _step_of(stored), 0))
            self._coordinator.saves.restored(_step_of(stored))
        event, text = "regrouped", f"Training from {source}"
        if any(plan.hand_overs for plan in regroup.messages.values()):
            event, text = "handing_over", "Moving shards to the workers that stay"
        self._begin_generation(event, f"{text} at step {self._status.step}")
        self._dispatch(regroup.messages, stored)

    def _begin_generation(self, event: str, text: str) -> None:
        size = len(self._table.members)
        first = next(name for name, worker in self._table.members.items() if worker.rank == 0)
        self._rendezvous.begin(self._group.generation, self._supervisor.processes[first].slot.node.address)
        self._hooks.begin(size)
        self._reports.ledger.begin(size)
        self._recovery.regrouped(self._table.members)
        self._log(event, f"{text} on {counted(size, 'worker')}.", step=self._status.step, world_size=size)
        self._show_status(urgent=True)  # before the workers can act on it

    def _dispatch(self, messages: Mapping[str, m.Enter | m.Plan], checkpoint: PublishedCheckpoint | None) -> None:
        for name, message in messages.items():
            message.threads = self._supervisor.runtime.threads(self._supervisor.processes[name].slot)
            message.checkpoint = None if checkpoint is None else str(checkpoint.path)
            self._send(name, message)

    def _job(self, function: bytes, resources: Resources) -> m.Job:
        return m.Job(
            function=function,
            run_name=self._directory.location.rpartition("/")[2],
            staging=str(self._directory.staging),
            cpus=resources.get("CPU", 0),
            gpus=resources.get("GPU", 0),
            file_server=None if self._files is None else self._files.file_server,
            patience_s=self._recorder.retrier.patience_s,
        )

    def _show_status(self, *, urgent: bool) -> None:
        if urgent or self._group.now - self._status_at >= max(TICK_S, len(self._table.workers) / 1000):
            self._status_at = self._group.now
            self._supervisor.echo()
            self._status.update()

    def _shut_down(self) -> None:
        assert self._end is not None
        self._workers.claim.want(0, 0)
        for stage in self._stages.values():
            stage.close()
        with self._supervisor.listener:
            self._end_processes()
        for pool in (self._workers, *(stage.pool for stage in self._stages.values())):
            pool.claim.close()
        if self._files is not None:
            self._files.close()
        self._directory.tell = self._directory.log_now
        error = describe(self._end, self._memory_advice, self._workers.nodes if self._files else {})
        text = f"The run {self._end.state} at step {self._status.step}." if error is None else error.text
        self._log(f"run_{self._end.state}", text, step=self._status.step)
        self._recorder.close()
        self._status.write(self._end.state, [], error)

    def _end_processes(self) -> None:
        """Ask them to exit, and kill those that have not started yet or that take too long."""
        supervisor = self._supervisor
        for name, process in supervisor.processes.items():
            self._send(name, m.Exit())
            if not process.pid:
                supervisor.kill(name)
        for seconds in (rules.EXIT_GRACE_S if self._stop_requests < 2 else 0, KILL_WAIT_S):
            deadline = time.monotonic() + seconds
            while supervisor.processes and time.monotonic() < deadline:
                for name, message in supervisor.receive(TICK_S):
                    if isinstance(message, m.Hello):
                        self._send(name, m.Exit())
                list(supervisor.events())  # which takes those that have exited out of `processes`
            for name in supervisor.processes:
                supervisor.kill(name)


def _step_of(checkpoint: PublishedCheckpoint | None) -> int:
    return 0 if checkpoint is None else checkpoint.manifest.step or 0
