"""The driver's event loop. It feeds the coordinator and the report ledger, and does what they decide."""

import functools
import time
from collections.abc import Mapping

import msgspec

from shoal._base import LoopClock, allow_many_open, write_atomically
from shoal._runs import FileServer, Result, RunDirectory, patience_s, result_of
from shoal._supervision import Boot, Failure, WorkerProcesses, failure_from, failure_of
from shoal.cluster import Draining, Exited, Resources, Runtime, Started
from shoal.errors import ClusterError
from shoal.train import _messages as m
from shoal.train._config import RunConfig, ScalingConfig, resources_of, worker_range
from shoal.train._driver.failure_message import describe
from shoal.train._driver.recorder import Recorder
from shoal.train._driver.rendezvous import Rendezvous
from shoal.train._driver.stage_processes import StageProcesses
from shoal.train._driver.status_file import StatusFile, span
from shoal.train._driver.work import Work
from shoal.train._rules import (
    EXIT_GRACE_S,
    Acquire,
    Action,
    Close,
    Coordinator,
    Doubt,
    End,
    Kill,
    Launch,
    Log,
    Outcome,
    Phase,
    RecoveryTimer,
    Regroup,
    Reject,
    ReportLedger,
    Send,
    WorkerTable,
)
from shoal.wire import Listener

_TICK_S = 0.1
_WORKERS_A_MS = 32
_HOLD_S = 5.0  # how long a rank waits in `report` for the others, at the most
_REMINDER_S = 30.0
_REAP_S = 30.0


class Controller:
    def __init__(
        self, work: Work, runtime: Runtime, directory: RunDirectory, scaling: ScalingConfig, config: RunConfig
    ) -> None:
        self._work, self._directory, self._memory_advice = work, directory, work.memory_advice
        self._resources = resources_of(scaling)
        self._recorder = Recorder(
            directory, config.checkpoint_config, config.callbacks or (), lambda: self._stop_requests > 1
        )
        self._store = self._recorder.store
        reported, of_loop = self._store.latest(of_loop=False), self._store.latest(of_loop=True)
        self._ledger = ReportLedger(sharded=reported is not None and reported.manifest.ranks > 1)
        self._roster = WorkerTable(
            *worker_range("num_workers", scaling.num_workers), scaling.elastic_resize_monitor_interval_s
        )
        failures = config.failure_config
        self._coordinator = Coordinator(self._roster, failures, has_checkpoint=reported is not None)
        self._coordinator.restored((of_loop and of_loop.manifest.step) or 0)
        self._rendezvous = Rendezvous(0)
        allow_many_open()
        self._listener: Listener[m.ToController] = Listener(m.ToController, runtime.host)
        timeouts = (failures.heartbeat_timeout_s, failures.step_timeout_s or failures.heartbeat_timeout_s)
        boot = Boot(self._listener.address, "", min(failures.health_check_interval_s, min(timeouts) / 4))
        crew = functools.partial(
            WorkerProcesses,
            boot=boot,
            preload=work.preload,
            logs=directory.logs,
            echo=config.echo_logs,
            wake=self._listener.wake,
        )
        self._crew = crew(runtime, self._resources)
        self._files = None
        if runtime.spans_machines:
            self._files = FileServer(directory, work.inputs, runtime.host, encrypt_bulk=runtime.encrypts_bulk)
        self._stages = [
            StageProcesses(
                one,
                crew(runtime, one.resources, role=one.role),
                failures,
                self._recorder,
                self._job(one.function, one.resources),
                self._listener.send,
            )
            for one in work.stages
        ]
        self._crews = [self._crew, *(stage.crew for stage in self._stages)]
        self._cluster_error: ClusterError | None = None
        """It is raised once the run has saved."""
        self._recovery = RecoveryTimer(time.monotonic)
        self._now = 0.0
        self._held: dict[str, float] = {}  # workers that wait in `report`, and until when
        self._storing: set[str] = set()  # those of them that also wait for their files to be stored
        self._stop_requests = 0
        self._reminded_at: float | None = None
        self._board = StatusFile(directory, self._coordinator, self._crew, self._stages, self._recorder)
        self._status_at = 0.0
        self._end: End | None = None

    def request_stop(self) -> None:
        """Save and end; at the second call, just end. Safe in any thread, and in a signal handler."""
        self._stop_requests += 1
        if self._stop_requests > 1:
            self._directory.give_up()
        self._listener.wake()

    def run(self) -> Result:
        try:
            self._directory.tell = self._on_news
            write_atomically(self._directory.control, msgspec.json.encode(self._listener.address), 0o600)
            self._recorder.begin()
            self._recorder.log("run_started", f"The run is in {self._directory.location}.")
            self._loop()
        except BaseException as error:
            self._end = End("failed", f"{type(error).__name__}: {error}")
            raise
        finally:
            self._shut_down()
        result = result_of(self._directory, self._board.status, self._recorder.history.rows)
        self._recorder.tell(lambda callback: callback.on_end(result))
        if (raised := self._recorder.callback_error or self._cluster_error) is not None:
            if self._end is not None and self._end.saved:
                raised.add_note(self._end.saved)
            raise raised
        return result

    def _loop(self) -> None:
        clock, wait = LoopClock(), 0.0
        while self._end is None:
            self._listen(clock, wait)
            self._on_process_events()
            self._advance_stages()
            self._check_storage()
            self._check_stop()
            self._settle(self._ledger.advance(self._now))
            self._crew.claim.want(*self._coordinator.wanted, minimum=self._coordinator.needed, unit=self._roster.unit)
            actions = self._coordinator.advance(self._crew.claim.room())
            for action in actions:
                self._act(action)
            self._release_reporters()
            kinds = set(map(type, actions))
            self._show_status(urgent=not kinds <= {Send, Acquire})
            wait = 0.0 if Close in kinds else _TICK_S

    def _listen(self, clock: LoopClock, wait: float) -> None:
        """A turn looks at every worker. So a large run lets messages gather, until one of them calls for an answer."""
        until = time.monotonic() + len(self._roster.workers) // _WORKERS_A_MS / 1000
        while True:
            messages = self._listener.receive(wait)
            self._now += clock.tick()
            self._coordinator.clock(self._now)
            for peer, message in messages:
                self._on_message(peer, message)
            if (wait := until - time.monotonic()) <= 0 or self._coordinator.group.actions:
                return

    def _on_message(self, peer: str, message: m.ToController) -> None:
        if isinstance(message, m.Scale):
            self._listener.send(peer, m.Proceed(self._rescale(message) or ""))
            return
        for stage in self._stages:
            if peer in stage.crew.processes:
                stage.heard(peer, message)
                return
        if not self._roster.listens_to(peer):
            return
        self._coordinator.heard(peer, message)
        self._recovery.heard(peer, message, self._coordinator.group.steady)
        rank = self._roster.members[peer].rank if peer in self._roster.members else None
        match message:
            case m.Vote() | m.Beat():
                pass
            case m.Report():
                self._on_report(peer, rank, message)
            case m.Hello():
                self._listener.send(peer, self._job(self._work.function, self._resources))
            case m.StoreRequest():
                for name, reply in self._rendezvous.handle(peer, message):
                    self._listener.send(name, reply)
            case m.Staging() if rank is not None:
                self._settle(self._ledger.staging(rank))
            case m.Saved():
                self._on_saved(message)
            case m.Warn(event, text):
                self._recorder.log(event, text, True)
            case m.Samples(name, data):
                self._recorder.save_samples(name, data)
            case m.Amend(step, metrics):
                self._recorder.amend(step, metrics)
            case m.Halt(error):
                self._halt("Training failed.", Failure("raised", f"{error.type}: {error.message}", error))
            case m.Ended() if rank is not None and self._roster.members[peer].returned:
                self._ledger.returned(rank)

    def _rescale(self, asked: m.Scale) -> str | None:
        """Returns why not, if it is refused."""
        if asked.role:
            if not (stage := next((one for one in self._stages if one.work.role == asked.role), None)):
                return f"This run has no {asked.role} processes. Stop it, and resume it with some."
            stage.count = asked.maximum
            self._recorder.log("rescaled", f"The number of {asked.role} processes is now to be {stage.count}.")
        elif refusal := self._roster.refusal(asked.minimum, asked.maximum):
            return refusal
        else:
            self._coordinator.rescale(asked.minimum, asked.maximum)
            self._recorder.log("rescaled", f"Now asking for {span(self._roster.minimum, self._roster.maximum)}.")
        return None

    def _advance_stages(self) -> None:
        for stage in self._stages:
            stage.advance(self._now, hiring=not self._coordinator.stopping)
            if stage.failure is not None:
                self._halt(*stage.failure, stage.work.memory_advice)
            elif stage.waiting_for and stage.work.resources.keys() & self._resources.keys():
                for worker in self._roster.dispensable():  # at once, since no step can end without the stage
                    self._coordinator.noticed(worker.name, 0)
                    self._crew.kill(worker.name)
                    self._roster.back_off()
                    stage.expect_room()

    def _halt(self, reason: str, failure: Failure, memory_advice: str = "") -> None:
        if not self._coordinator.stopping:
            self._memory_advice = memory_advice or self._memory_advice
            self._coordinator.group.fail(reason, failure)

    def _on_saved(self, part: m.Saved) -> None:
        if (outcome := self._recorder.save_loop(part)) is None:
            return
        if outcome.error is None:
            self._coordinator.saves.published(outcome.step)
        elif outcome.final:
            self._coordinator.saves.failed(outcome.step, outcome.error)

    def _on_report(self, peer: str, rank: int | None, report: m.Report) -> None:
        if rank is not None:
            if outcomes := self._ledger.report(rank, report, self._now):
                self._settle(outcomes)
        elif report.files is not None:  # a newcomer's set-up repeats what the members have reported
            self._store.discard([report.files])
        if report.waits:
            self._held[peer] = self._now + (0 if report.files is None else _HOLD_S)
        if rank is not None and report.files is not None:
            self._storing.add(peer)
        if rank is not None and self._coordinator.schedule is None:
            self._progressed()

    def _release_reporters(self) -> None:
        """Let `report` return, unless its checkpoint may not count yet, or is to end the generation."""
        undecided = self._ledger.undecided and self._coordinator.group.phase is Phase.TOGETHER
        if hold := bool(self._held) and (undecided or self._coordinator.awaits_checkpoint):
            self._coordinator.holding_reports()
        for name, until in list(self._held.items()):
            if name in self._storing and self._directory.storing:
                self._coordinator.holding_reports()
            elif not hold or self._now >= until:
                del self._held[name]
                self._storing.discard(name)
                self._listener.send(name, m.Proceed())

    def _settle(self, outcomes: list[Outcome]) -> None:
        if self._store.in_use is not None and self._ledger.has_moved_on:
            self._store.in_use = None
        if self._recorder.carry_out(outcomes):
            self._coordinator.checkpointed(whole=not self._ledger.rank_0_may_join)

    def _on_process_events(self) -> None:
        for name, event in self._crew.events():
            match event:
                case Started(pid):
                    self._coordinator.started(name)
                    on = self._crew.nodes[name]
                    self._recorder.log("worker_started", f"{name} started on {on}.", worker=name, node=on.id, pid=pid)
                case Draining(seconds):
                    self._coordinator.noticed(name, seconds)
                case Exited():
                    try:
                        failure = failure_of(event, self._work.memory_advice)
                    except ClusterError as error:  # no new worker can start, but those at work may have state to save
                        failure, self._cluster_error = None, error
                        self._halt("Training failed.", failure_from(error))
                    self._coordinator.exited(name, failure)

    def _on_news(self, event: str, text: str, warning: bool) -> None:
        self._directory.news.put((event, text, warning))
        self._listener.wake()

    def _check_storage(self) -> None:
        while not self._directory.news.empty():
            self._recorder.log(*self._directory.news.get())
        self._directory.check()

    def _check_stop(self) -> None:
        if self._work.obstacle and self._coordinator.needed and (error := self._work.obstacle()):
            self._halt("Training failed.", failure_from(error))
        if self._recorder.error is not None:
            self._halt("Training failed.", failure_from(self._recorder.error))
        if (self._stop_requests or self._recorder.callback_error) and not self._coordinator.stopping:
            self._coordinator.stop()
            self._recorder.log("stopping", "Saving and stopping. A second signal stops at once.", True)
        if self._stop_requests > 1:
            self._end = End("stopped")

    def _act(self, action: Action) -> None:
        match action:
            case Send():
                self._listener.send(action.worker, message := action.message)
                if isinstance(message, m.Commit):
                    self._progressed()
                self._recovery.sent(message)
            case Kill(name):
                self._crew.kill(name)
            case Acquire(at_least, at_most):
                self._acquire(at_least, at_most)
            case Launch():
                self._launch(action)
            case Regroup():
                self._regroup(action)
            case Close(lost):
                self._recorder.carry_out(outcomes := self._ledger.close(lost))
                if any(isinstance(outcome, Doubt) for outcome in outcomes):
                    self._coordinator.doubt_checkpoint()
                self._store.sweep(self._crew.processes, self._recorder.awaiting_shards())
            case Reject():
                self._recorder.reject_doubted()
            case Log(event, text, warning, fields):
                self._recorder.log(event, text, warning, step=self._board.step, **fields)
                self._recovery.logged(event, fields.get("worker"))
            case End("finished" | "stopped") if self._recorder.error is not None:
                self._end = End("failed", "Training failed.", failure_from(self._recorder.error))
            case End("finished") if (check := self._work.final_check) and (error := check(self._recorder.history.rows)):
                self._end = End("failed", "Training failed.", failure_from(error))
            case End():
                self._end = action

    def _progressed(self) -> None:
        if (recovery := self._recovery.progressed()) is not None:
            self._recorder.log("recovered", str(recovery), step=self._board.step, **msgspec.structs.asdict(recovery))

    def _acquire(self, at_least: int, at_most: int) -> None:
        if hired := self._crew.hire(at_least, at_most):
            self._coordinator.added(hired)
        elif self._crew.claim.obstacle() or not self._crew.claim.arriving():
            self._coordinator.refused()
        if not self._coordinator.starved:
            self._reminded_at = None
        elif self._reminded_at is None or self._now - self._reminded_at >= _REMINDER_S:
            self._reminded_at = self._now
            self._recorder.log("waiting", f"Waiting for {self._board.waiting_for()}.", True)

    def _launch(self, launch: Launch) -> None:
        stored = self._store.in_use = self._store.latest_sound(of_loop=False)
        if launch.generation is not None:
            self._recorder.entered()
            source = "" if stored is None else f" from {stored.path.name}"
            self._begin(launch.generation, "group_started", f"Calling the function{source}")
        self._dispatch(launch.messages, None if stored is None else str(stored.path))

    def _regroup(self, regroup: Regroup) -> None:
        stored, source = None, "live state"
        if regroup.restore:
            stored = self._store.latest_sound(of_loop=True)
            source = "the start" if stored is None else stored.path.name
            self._recorder.rewind(stored)
            self._coordinator.restored((stored and stored.manifest.step) or 0)
        if any(plan.hand_overs for plan in regroup.messages.values()):
            self._begin(
                regroup.generation, "handing_over", f"Moving shards to those that stay at step {self._board.step}"
            )
        else:
            self._begin(regroup.generation, "regrouped", f"Training from {source} at step {self._board.step}")
        self._dispatch(regroup.messages, None if stored is None else str(stored.path))

    def _begin(self, generation: int, event: str, text: str) -> None:
        size = len(self._roster.members)
        self._rendezvous = Rendezvous(generation)
        self._ledger.begin(size)
        self._recovery.regrouped(self._roster.members)
        self._recorder.log(event, f"{text} on {span(size, size)}.", step=self._board.step, world_size=size)
        self._show_status(urgent=True)  # before the workers can act on it

    def _dispatch(self, messages: Mapping[str, m.Enter | m.Plan], checkpoint: str | None) -> None:
        for name, message in messages.items():
            message.threads, message.checkpoint = self._crew.threads(name), checkpoint
            self._listener.send(name, message)

    def _job(self, function: bytes, resources: Resources) -> m.Job:
        return m.Job(
            function=function,
            run_name=self._directory.location.rpartition("/")[2],
            staging=str(self._directory.staging),
            process_group=self._work.process_group,
            cpus=resources.get("CPU", 0),
            gpus=resources.get("GPU", 0),
            file_server=None if self._files is None else self._files.file_server,
            patience_s=patience_s(),
        )

    def _show_status(self, *, urgent: bool) -> None:
        if urgent or self._now - self._status_at >= max(_TICK_S, len(self._roster.workers) / 1000):
            self._status_at = self._now
            self._crew.echo()
            self._board.update()

    def _shut_down(self) -> None:
        assert self._end is not None
        self._crew.claim.want(0, 0)
        for stage in self._stages:
            stage.close()
        with self._listener:
            for name in self._crew.processes:
                self._listener.send(name, m.Exit())
            for name in [name for name, process in self._crew.processes.items() if not process.pid]:
                self._crew.kill(name)
            self._await_exits(EXIT_GRACE_S if self._stop_requests < 2 else 0)
            for name in self._crew.processes:
                self._crew.kill(name)
            self._await_exits(_REAP_S)
        for crew in self._crews:
            crew.claim.close()
        if self._files is not None:
            self._files.close()
        self._directory.tell = self._directory.tell_now
        error = describe(self._end, self._memory_advice, self._crew.nodes if self._files else {})
        text = f"The run {self._end.state} at step {self._board.step}." if error is None else error.text
        self._recorder.log(f"run_{self._end.state}", text, step=self._board.step)
        self._recorder.close()
        self._board.write(self._end.state, [], error)

    def _await_exits(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(crew.processes for crew in self._crews) and time.monotonic() < deadline:
            for peer, message in self._listener.receive(_TICK_S):
                if isinstance(message, m.Hello):
                    self._listener.send(peer, m.Exit())
            for _ in (event for crew in self._crews for event in crew.events()):
                pass
