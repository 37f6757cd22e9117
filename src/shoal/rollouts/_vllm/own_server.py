"""A vLLM server that one sampling process starts, watches and replaces."""

import tempfile
import time
from pathlib import Path

from shoal._lm import files_to_load
from shoal.errors import ConfigError
from shoal.rollouts._sampler import SamplerLost
from shoal.rollouts._settings import RolloutSettings
from shoal.rollouts._vllm.client import SILENCE_S, Check, Client, Unreachable
from shoal.rollouts._vllm.flags import parse_vllm_command
from shoal.rollouts._vllm.launch import server_arguments, server_environment
from shoal.rollouts._vllm.needs import Needs, check_can_reload
from shoal.rollouts._vllm.private_folder import PrivateFolder
from shoal.rollouts._vllm.process import ServerProcess
from shoal.train import Warn, send_to_controller

_NAME = "The vLLM server"
_MOST_LOSSES, _MOST_FAILED_STARTS = 3, 2
_POLL_S, _REMINDER_S, _START_S = 0.2, 60.0, 1800.0
_LONGEST_PARENT = 40  # A socket's path may have 107 bytes, and vLLM makes some with long names.


class OwnServer:
    """It listens on a Unix socket in a private folder.

    Attributes:
        losses: How often it has been lost since the sampler last got any further.
    """

    def __init__(self, settings: RolloutSettings, needs: Needs, model_folder: Path) -> None:
        self._settings, self._needs, self._model_folder = settings, needs, model_folder
        self._command = parse_vllm_command(settings.config.vllm_command)
        self._command.check_exists()
        check_can_reload(model_folder, settings.config.device)
        parent = tempfile.gettempdir()
        self._folder = PrivateFolder(Path(parent if len(parent.encode()) <= _LONGEST_PARENT else "/tmp"))
        self._socket, self._model = self._folder.path / "socket", self._folder.path / "model"
        self._model.mkdir()
        for name in files_to_load(model_folder):  # vLLM would read whatever other weights lie beside these.
            (self._model / name).symlink_to((model_folder / name).resolve())
        self._process: ServerProcess | None = None
        self._has_answered, self._failure = False, ""
        self.losses = 0

    def connect(self, check: Check) -> Client:
        """If `check` raises, the server goes on starting, and the next call waits for the same one."""
        if self._failure:
            raise ConfigError(self._failure)
        if self._process is None:
            self._start()
        silence = self._settings.config.step_timeout or SILENCE_S
        client = Client(_NAME, "http://localhost", socket=self._socket, watch=self._watch, silence=_START_S)
        while not self._answers(client, check):
            check()
            self._watch()
            self._remind()
            time.sleep(_POLL_S)
        self._has_answered = True
        return Client(_NAME, "http://localhost", socket=self._socket, watch=self._watch, silence=silence)

    def drop(self, error: SamplerLost) -> None:
        """Ends what is left of the server. If it is lost too often, the next `connect` raises."""
        assert self._process is not None
        process, self.losses = self._process, self.losses + 1
        cannot_start = not self._has_answered and (process.exit_code or 0) > 0
        self.stop()
        if self.losses >= (_MOST_FAILED_STARTS if cannot_start else _MOST_LOSSES):
            what = "cannot start" if cannot_start else f"has been lost {self.losses} times in a row with no progress"
            self._failure = (
                f"vLLM {what}. {error} Its output ends with:\n{process.last_words() or '(nothing)'}\n"
                "All of it is in the run's logs. Add the arguments that vLLM needs to --vllm-command, lower "
                "--sampler-rows or --max-length if memory is short, or use --sampler builtin."
            )

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process = None

    def close(self) -> None:
        self.stop()
        self._folder.close()

    def _start(self) -> None:
        self._socket.unlink(missing_ok=True)
        command = [*self._command.program, "serve", str(self._model), "--uds", str(self._socket), "--host", "127.0.0.1"]
        command += [*server_arguments(self._settings, self._needs, self._model_folder), *self._command.arguments]
        self._process = ServerProcess(command, server_environment(self._settings, self._needs, self._folder.path))
        self._has_answered, self._started_at, self._remind_after = False, time.monotonic(), _REMINDER_S

    def _answers(self, client: Client, check: Check) -> bool:
        try:
            client.call("/health", check)
        except Unreachable:
            return False
        return True

    def _watch(self) -> None:
        assert self._process is not None
        if fault := self._process.fault():
            raise SamplerLost(f"{_NAME} {fault}.")

    def _remind(self) -> None:
        assert self._process is not None
        if (waited := time.monotonic() - self._started_at) > _START_S:
            raise SamplerLost(f"{_NAME} has not started in {waited:.0f} s.")
        if waited > self._remind_after:
            self._remind_after += _REMINDER_S
            line = self._process.last_words().rpartition("\n")[2] or "(nothing)"
            send_to_controller(
                Warn("waiting", f"Waiting for vLLM to start, for {waited:.0f} s so far. It says: {line}")
            )
