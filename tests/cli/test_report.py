"""`shoal report`, as headless Chromium sees it."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal import tune
from shoal._runs.run_directory import RunDirectory, Status
from shoal.cli._report.charts import Series, curves, is_number
from shoal.cli._report.run_page import describe_run
from shoal.cli._report.timeline import timeline_of
from tests.grpo.conftest import flags, grpo, policy, samples  # noqa: F401
from tests.support import events, status

HOSTILE = "</td></svg><script>document.title='owned'</script><img src=x.png> &amp; {{ 7 * 7 }} \"'"
TAGS = (
    "html head meta title style body h1 h2 p dl dt dd div span b i pre details summary table tbody tr th td "
    "figure figcaption svg g path text polyline circle"
)


class Page(HTMLParser):
    """Its text, each table's rows by id or class, and each chart's lines by title."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.tables, self.lines, self._cell = set(), "", {}, {}, None
        self.feed(html)
        assert self.tags <= set(TAGS.split()) and not re.search(
            r"<[^>]* (src|href|on\w+)=", re.sub('"[^"]*"', "", html)
        )

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        if tag == "table":
            self._table = self.tables.setdefault(attributes.get("id", "samples"), [])
        elif tag == "tr":
            self._row = []
        elif tag == "td":
            self._cell = ""
        elif tag == "svg":
            self._chart = self.lines.setdefault(attributes["aria-label"].rpartition(", by ")[0], [])
        elif tag == "polyline":
            self._chart.append([tuple(map(float, point.split(","))) for point in attributes["points"].split()])

    def handle_endtag(self, tag):
        if tag == "td":
            self._row.append(self._cell.strip())
            self._cell = None
        elif tag == "tr" and self._row:
            self._table.append(self._row)

    def handle_data(self, data):
        self.text += data
        if self._cell is not None:
            self._cell += data


@pytest.fixture
def page(shoal, tmp_path):
    """Chromium's document, if it is installed. It runs where there is no network."""

    def page(directory):
        assert f"{directory}/report.html" in shoal("report", directory).out
        if shutil.which("chromium") is None:
            return Page((directory / "report.html").read_text())
        quiet = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
        command = ["unshare", "--map-root-user", "--net", "chromium", "--no-sandbox", *quiet.split()]
        command += [f"--user-data-dir={tmp_path}/chromium", "--dump-dom", (directory / "report.html").as_uri()]
        return Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)

    return page


def test_a_run_with_a_failure_and_samples_live_and_finished(grpo, shoal, page, at_step, data, tmp_path):  # noqa: F811
    run = tmp_path / "run"
    data.write_text(json.dumps({"prompt": HOSTILE, "answer": HOSTILE}) + "\n")

    def look_and_kill():
        os.kill(status(run)["workers"][1]["pid"], signal.SIGKILL)
        shoal("report", run, "--output", tmp_path / "live.html")

    at_step[2] = look_and_kill
    grpo("--steps", 6, "--workers", 2, "--batch-size", 1, "--eval-data", data)
    assert "running" in Page((tmp_path / "live.html").read_text()).text
    seen = page(run)
    assert "finished" in seen.text and "6 of 6" in seen.text
    assert [len(line) for line in seen.lines["reward"]] == [2, 6] and len(seen.lines["loss"][0]) == 6
    ((_, step, cause, what, pause, redone, *_),) = seen.tables["faults"]
    (lost,), (recovered, *_) = events(run, "worker_lost"), events(run, "recovered")
    assert (int(step), what, pause, redone) == (lost["step"], lost["message"], f"{recovered['total_s']:.2f} s", "0")
    assert cause == "killed" and f"1 fault (1 killed): {pause} lost" in shoal("status", run).out
    shares = {name: float(share[:-1]) for name, _, share, _ in seen.tables["time"]}
    assert {"Training", "Sampling and scoring", "Recovering from failures"} <= shares.keys()
    assert sum(shares.values()) == pytest.approx(100, abs=0.5)
    prompt, _, reward, _ = seen.tables["samples"][0]
    assert prompt.count(HOSTILE) == 2 and float(reward) == pytest.approx(samples(run)[-1][0]["reward"], rel=1e-3)


def test_a_sweeps_trials_are_compared(page, tmp_path):
    def trial(config):
        for step in range(3):
            tune.report({"loss": config["lr"] + 1 / (step + 1)})
        if config["lr"] == 0.001:
            raise ValueError(HOSTILE)

    space = {"lr": tune.grid_search([0.1, 0.001, 0.01]), HOSTILE: tune.choice([HOSTILE])}
    configs = {"tune_config": tune.TuneConfig("loss", "min"), "run_config": tune.RunConfig("sweep", tmp_path)}
    tune.Tuner(trial, param_space=space, **configs).fit()
    seen = page(tmp_path / "sweep")
    assert [row[1:] for row in seen.tables["trials"]] == [
        [state, lr, HOSTILE, "3", loss]
        for state, lr, loss in [
            ("finished", "0.01", "0.3433"),
            ("finished", "0.1", "0.4333"),
            ("failed", "0.001", "0.3343"),
        ]
    ]
    assert len(seen.lines["loss"]) == 3 and "loss by lr" in seen.lines and f"ValueError {HOSTILE}" in seen.text


def test_a_long_run_with_odd_metrics_and_a_torn_line_makes_a_small_page(shoal, tmp_path):
    rows = [{"loss": 1 / n, HOSTILE: {"x": n % 7}, "text": "a", "none": None} for n in range(1, 20001)]
    (tmp_path / "metrics.jsonl").write_text(
        "".join(json.dumps(row | {"big": n}) + "\n" for n, row in enumerate(rows)) + '{"lo'
    )
    RunDirectory(tmp_path).write_status(Status(state="running"))
    shoal("report", tmp_path)
    seen = Page(html := (tmp_path / "report.html").read_text())
    assert (
        "killed" in seen.text and list(seen.lines) == ["loss", f"{HOSTILE}/x", "workers", "big"] and len(html) < 40_000
    )
    assert "Give --output" in shoal("report", tmp_path, "--output", tmp_path / "no/page.html", expect=2).err
    assert "not a run directory" in shoal("report", tmp_path / "nothing", expect=2).err


def test_a_run_at_a_url_gets_its_page_there(shoal, tmp_path):
    import fsspec

    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/run"
    store.pipe(f"{url}/status.json", b'{"format": 1, "state": "finished"}')
    store.pipe(
        f"{url}/samples/step-00000004.jsonl", b'{"prompt": [{"role": "user", "content": "Why?"}], "reward": 2}\n'
    )
    shoal("report", url)
    ((prompt, _, reward, _),) = Page(store.cat(f"{url}/report.html").decode()).tables["samples"]
    assert prompt == "userWhy?" and reward == "2"


def test_each_held_out_set_has_its_own_series_and_the_last_one_leads(shoal, tmp_path):
    rows = [{"step": n, "reward": n / 8} for n in range(1, 5)]
    rows[1] |= {"eval_reward": 0.111}
    rows[2] |= {"initial_eval2_reward": 0.7}
    rows[3] |= {"eval2_reward": 0.777}
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "samples").mkdir(0o700)
    for name in ("eval-00000002", "eval2-00000002"):
        (tmp_path / f"samples/{name}.jsonl").write_text(json.dumps({"prompt": name, "reward": 1}) + "\n")
    (directory := RunDirectory(tmp_path)).write_status(Status(state="finished"))

    run = describe_run(directory)
    assert run["figures"] == {"reward": 0.5, "eval2_reward": 0.777}
    assert [(one.name, one.points) for one in run["leading"][0].series if one.dots] == [
        ("eval_reward", [(2, 0.111)]),
        ("eval2_reward", [(2, 0.7), (4, 0.777)]),
    ]
    assert [row["prompt"] for rows in run["samples"].values() for row in rows] == ["eval2-00000002"]
    shoal("report", tmp_path)
    assert (tmp_path / "report.html").stat().st_mode & 0o777 == 0o600  # since it quotes the samples


def test_time_between_drivers_does_not_count_and_a_replay_is_a_cost():
    told = [
        (0, "run_started", {}),
        (2, "group_started", {"world_size": 2}),
        (5, "regrouped", {"world_size": 2, "step": 0}),
        (20, "worker_lost", {"rank": 1, "step": 9}),
        (21, "worker_lost", {"rank": None, "step": 9}),
        (23, "regrouped", {"world_size": 2, "step": 4}),
        (25, "recovered", {"cause": "failure", "total_s": 5.5, "first_step_s": 1.5}),
        (1000, "run_started", {}),
        (1001, "group_started", {"world_size": 3}),
    ]
    line = timeline_of([{"time": time, "event": kind, **rest} for time, kind, rest in told], now=1010)
    assert (line.seconds, line.starting, line.recovering) == (35, 6, 4)
    assert line.fault_times == [20, 21, 25]
    assert [(one.cost.lost_s, one.cost.steps_replayed) for one in line.faults.all] == [(5.5, 5), *[(None, None)] * 2]
    assert line.workers[2::2] == [(2, 2), (5, 2), (20, 1), (23, 2), (25, 0), (26, 3), (35, 3)]


def test_status_and_the_page_give_each_fault_its_cause_and_its_cost(shoal, tmp_path):
    stack = f'  File "a.py", line 1, in outer\n    inner()\n  File "b.py", line 2, in inner\n    {HOSTILE}\n'
    told = [
        ("run_started", {}),
        ("stage_lost", {}),  # as earlier releases wrote it
        ("worker_lost", {"rank": 1, "out_of_memory": True}),
        ("nan_recomputed", {"cause": "nan", "lost_s": 0.25}),
        ("worker_corrupt", {"cause": "corrupt", "rank": 0}),
        ("recovered", {"cause": "failure", "total_s": 4, "steps_replayed": 2, "micro_batches_kept": 21}),
        ("recovered", {"cause": "resize", "total_s": 100}),
        ("group_failed", {"cause": "hung", "message": "No progress."}),
        ("worker_evicted", {"cause": "hung", "rank": 0, "message": "It hung.", "stack": stack}),
        ("recovered", {"cause": "failure", "total_s": 95}),
        ("of_a_later_release", {"cause": HOSTILE, "message": "\x1b[2J", "step": "?", "lost_s": [], "stack": 1}),
    ]
    rows = [{"time": time, "event": kind, "message": kind, "step": 7} | rest for time, (kind, rest) in enumerate(told)]
    (tmp_path / "events.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    RunDirectory(tmp_path).write_status(Status(state="finished"))

    found = json.loads(shoal("status", tmp_path, "--json").out)
    assert found["cost_of_faults"] == {"lost_s": 99.25, "steps_replayed": 2, "micro_batches_kept": 21}
    assert [one["cause"] for one in found["faults"]] == ["unknown", "out_of_memory", "nan", "corrupt", "hung", HOSTILE]
    assert [one["cost"]["lost_s"] for one in found["faults"]] == [None, 4, 0.25, 4, 95, None]
    text = shoal("status", tmp_path).out
    assert "0:01:39 lost, 2 steps replayed, 21 micro-batches kept. The latest 5:" in text
    assert 'step 7  hung  0:01:35 lost\n    It hung.\n    File "b.py", line 2, in inner\n' in text
    assert "stage_lost" not in text and "\x1b" not in text
    shoal("report", tmp_path)
    table = Page((tmp_path / "report.html").read_text()).tables["faults"]
    assert [row[2] for row in table] == [one["cause"] for one in found["faults"]]
    assert table[3][4:] == ["4.00 s", "2", "21"] and table[4][3] == f"It hung.No progress.\n{stack.rstrip()}"


@pytest.mark.parametrize("cause", [{"cause": "hung"}, {}])  # Earlier releases recorded none.
@pytest.mark.parametrize("evicted", [[], [0], [0, 1]])
@pytest.mark.parametrize("group_at", [0, 2])
def test_a_hang_is_one_fault_for_each_worker_that_is_evicted(cause, evicted, group_at):
    told = [{"event": "worker_evicted", "rank": rank, **cause} for rank in evicted]
    told.insert(group_at, {"event": "group_failed", **cause})
    line = timeline_of([{"time": 1} | one for one in [*told, {"event": "recovered", "total_s": 95}] * 2], now=None)
    assert [(one.rank, one.cost.lost_s) for one in line.faults.all] == [(rank, 95) for rank in evicted or [None]] * 2
    assert line.faults.total.lost_s == 190 and len(line.fault_times) == len(line.faults.all)


@given(st.lists(st.tuples(*[(st.floats() | st.integers()).filter(is_number)] * 2), min_size=1))
def test_any_numbers_are_drawn_within_the_chart(points):
    chart = curves("", "", [Series("", sorted(points))])
    for x, y in chart.series[0].points:
        assert -1e-3 <= chart.x_axis.fraction(x) <= 1.001 and -1e-3 <= chart.y_axis.fraction(y) <= 1.001
    assert 2 <= len(chart.y_axis.ticks) <= 8 and all(math.isfinite(chart.y(at)) for at, _ in chart.y_axis.ticks)
