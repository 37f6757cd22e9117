"""The recipes in a real IPython kernel."""

import sys

import psutil
import pytest
from jupyter_client import KernelManager

from shoal.recipes import grpo, sft
from tests.cli.conftest import metrics
from tests.support import status, wait_for

SETUP = """
from shoal.recipes import grpo, sft

def variety(scale):
    return lambda completions: [len(set(one)) / scale for one in completions]

common = dict(data=rows, device="cpu", lr=1e-3, schedule="constant", warmup_steps=0, deterministic=True)
rl = dict(common, reward=variety(4), batch_size=2, group_size=4, max_new_tokens=8)
"""


class Kernel:
    def __init__(self, folder):
        self.manager = KernelManager(transport="ipc", ip="kernel", connection_file=str(folder / "kernel.json"))
        self.manager.kernel_spec.argv[0] = sys.executable
        self.manager.start_kernel(cwd=folder)
        self.client = self.manager.blocking_client()
        self.client.start_channels()
        self.client.wait_for_ready(240)

    def finish(self, request):
        """What a cell printed, and the name of its exception."""
        printed, error = "", None
        while True:
            message = self.client.get_iopub_msg(timeout=240)
            if message["parent_header"].get("msg_id") == request:
                content = message["content"]
                printed += content.get("text", "") + "\n".join(content.get("traceback", ()))
                error = content.get("ename", error)
                if content.get("execution_state") == "idle":
                    return printed, error

    def run(self, code):
        printed, error = self.finish(self.client.execute(code))
        assert error is None, printed
        return printed


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The sockets' paths are relative, since they must be short.
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    kernel = Kernel(tmp_path)
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


def test_a_notebook_fine_tunes_then_trains_on_a_closure_and_resumes_after_an_interrupt(kernel, policy, rows, tmp_path):
    kernel.run(f"rows = {rows!r}\n{SETUP}")
    printed = kernel.run(f"run = sft(model={str(policy)!r}, out='sft', steps=3, **common)")
    assert "\rstep 3/3  loss" in printed and "\nDone. The model is in" in printed and "\x1b" not in printed

    endless = kernel.client.execute("grpo(model=run.model, out='rl', steps=10**6, **rl)", stop_on_error=False)
    wait_for(lambda: status(tmp_path / "rl")["step"] >= 2, "two steps")
    process = psutil.Process(kernel.manager.provisioner.pid)
    started = process.children(recursive=True)
    kernel.manager.interrupt_kernel()
    printed, error = kernel.finish(endless)
    assert error == "KeyboardInterrupt" and "The same call resumes" in printed
    assert started and not process.children() and not psutil.wait_procs(started, timeout=30)[1]

    stopped = status(tmp_path / "rl")
    assert stopped["state"] == "stopped" and stopped["checkpoints"] == [f"step-{stopped['step']:08d}"]
    steps = stopped["step"] + 2
    assert f"at step {stopped['step']} " in kernel.run(f"grpo(model=run.model, out='rl', steps={steps}, **rl)")

    exec(SETUP, names := {"rows": rows})
    tuned = sft(model=policy, out="calm-sft", steps=3, **names["common"])
    calm = grpo(model=tuned.model, out="calm-rl", steps=steps, **names["rl"])
    assert metrics("sft", "loss") == metrics(tuned.path, "loss")
    assert [metrics("rl", name) for name in ("loss", "reward")] == [metrics(calm.path, n) for n in ("loss", "reward")]
