"""Runs the tests that are marked `isolated` in namespaces of their own, and reports them as if they ran here.

Ray asks cloud metadata addresses as it starts and listens on every interface, so it may run only where there is no
way out. Each file's marked tests share one child pytest. When that ends, so does every process that it started.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import ROOT, read_lines

_REPORTS = "SHOAL_TEST_REPORTS"
_UNSHARE = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
ENTER = [*_UNSHARE, "sh", "-c", 'ip link set lo up && "$@"', "sh"]
ENTER_AS_ROOT = [word for word in ENTER if word != "--map-root-user"]  # Slurm's daemons fail in a user namespace
_configs = []


def is_inside():
    return _REPORTS in os.environ


def pytest_configure(config):
    _configs.append(config)


def pytest_runtest_logreport(report):
    if is_inside():
        with Path(os.environ[_REPORTS]).open("a") as file:
            data = _configs[0].hook.pytest_report_to_serializable(config=_configs[0], report=report)
            file.write(json.dumps(data) + "\n")


def pytest_collection_modifyitems(items):
    marked = [item for item in items if _must_move(item)]
    if marked and (reason := obstacle()):
        for item in marked:
            item.add_marker(pytest.mark.skip(reason=f"cannot make a network namespace: {reason}"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if not _must_move(item) or obstacle():
        return None
    item.config.hook.pytest_timeout_cancel_timer(item=item)  # the child times each test itself
    together = tuple(other.nodeid for other in item.session.items if other.path == item.path and _must_move(other))
    found, output = _run_isolated(together, is_slurm=item.get_closest_marker("slurm") is not None)
    reports = [
        item.config.hook.pytest_report_from_serializable(config=item.config, data=data)
        for data in found
        if data["nodeid"] == item.nodeid
    ]
    if not any(report.when == "teardown" for report in reports):
        text = f"The isolated pytest ended before this test did:\n{output[-5000:]}"
        reports.append(pytest.TestReport(item.nodeid, item.location, {}, "failed", text, "call"))
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in reports:
        if report.skipped:
            report.longrepr = tuple(report.longrepr)
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    item.session._setupstate.teardown_exact(nextitem)  # noqa: SLF001
    return True


def _must_move(item):
    return item.get_closest_marker("isolated") is not None and not is_inside()


@functools.cache
def obstacle():
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if shutil.which(tool) is None]:
        return f"{missing[0]} is not installed"
    trial = subprocess.run([*ENTER, "true"], capture_output=True, text=True)
    return trial.stderr.strip() or "unshare failed" if trial.returncode else None


@functools.cache
def _run_isolated(tests, is_slurm):
    with tempfile.TemporaryDirectory(prefix="ns", dir="/tmp") as folder:  # short, for the paths of Ray's sockets
        environment = {
            name: value
            for name, value in os.environ.items()
            if not (name.startswith(("RAY_", "AWS_")) or name.endswith("_SOCKET_IFNAME") or "proxy" in name.lower())
        }
        environment |= {
            _REPORTS: f"{folder}/reports",
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "HF_HUB_OFFLINE": "1",
            "XDG_CACHE_HOME": f"{folder}/cache",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        options = ["-p", "no:cacheprovider", f"--basetemp={folder}/t", f"--tb={_configs[0].option.tbstyle}"]
        command = [*(ENTER_AS_ROOT if is_slurm else ENTER), sys.executable, "-m", "pytest", *options, *tests]
        done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return read_lines(f"{folder}/reports"), done.stdout.decode(errors="replace")
