"""A run's logs and records only watch it: when they cannot be written, it goes on."""

import contextlib
import random
import resource
import subprocess
import sys

import pytest

from shoal._base.json_lines import JsonLines
from shoal.train import Callback, report
from tests.support import read_lines
from tests.train import toy

UNLIMITED = resource.getrlimit(resource.RLIMIT_FSIZE)


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, UNLIMITED if size is None else (size, UNLIMITED[1]))


@contextlib.contextmanager
def lifting_the_limit():
    try:
        yield
    finally:
        limit_files(None)


def test_a_worker_prints_on_through_a_full_disk(tmp_path):
    def function():
        for size in (None, 0, None):
            limit_files(size)
            print("out", size, flush=True)
            sys.stderr.buffer.write(f"err {size}\n".encode())

    toy.trainer(tmp_path, 1, function=function).fit()
    assert (tmp_path / "run/logs/worker-0.log").read_text() == "out None\nerr None\n" * 2


def test_a_worker_starts_though_its_log_cannot_be_made(tmp_path):
    class Obstacle(Callback):
        def on_start(self, path):
            (tmp_path / "run/logs").rmdir()

    function = lambda: print("lost") or report({"done": 1})  # noqa: E731
    assert toy.trainer(tmp_path, 1, function=function, run={"callbacks": [Obstacle()]}).fit().metrics == {"done": 1}


def test_printing_into_a_closed_pipe_or_a_full_device_does_not_fail():
    code = "from shoal._base.printing import *; never_fail_to_print(); input(); print('x'); print('y', file=sys.stderr)"
    with open("/dev/full", "w") as full:  # noqa: PTH123
        child = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, stderr=full)
    child.stdout.close()
    child.stdin.write(b"\n")
    child.stdin.close()
    assert child.wait(240) == 0


def test_records_that_are_still_unwritten_at_the_end_get_a_warning(tmp_path, caplog):
    class Filler(Callback):
        def on_report(self, metrics, checkpoint):
            limit_files(0)

    def function():
        for step in range(4):
            report({"step": step})

    with lifting_the_limit():
        result = toy.trainer(tmp_path, 1, function=function, run={"callbacks": [Filler()]}).fit()
    assert len(result.metrics_dataframe) == 4 and read_lines(tmp_path / "run/metrics.jsonl") == [{"step": 0}]
    for words in ("metrics.jsonl lacks up to 3 last rows", "events.jsonl lacks", "status.json cannot be written"):
        assert words in caplog.text


@pytest.mark.parametrize("seed", range(20))
def test_rows_arrive_once_and_in_order_when_there_is_room_again(tmp_path, seed):
    chance, lines = random.Random(seed), JsonLines(tmp_path / "rows.jsonl")
    with lifting_the_limit():
        for number in range(30):
            limit_files(chance.choice([None, chance.randrange(200)]))
            lines.append({"number": number})
            chance.choice([lines.flush, lines.flush, lambda: lines.replace(lines.rows[:-2]), lambda: None])()
    assert lines.flush() is None and read_lines(tmp_path / "rows.jsonl") == lines.rows
