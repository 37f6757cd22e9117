"""From a value of `--data` to its files: folders, globs, URLs and datasets on the Hub, as docs/sources.md has them."""

import io
import json
import shlex
import zipfile
from pathlib import Path

import datasets
import pandas as pd
import pytest

from shoal._data import find_files, parse_source, share_of
from shoal._data.readers import read_raw_rows
from shoal.errors import ConfigError
from tests.cli.conftest import data, metrics, model, sft, shoal, write_rows  # noqa: F401
from tests.data import servers
from tests.data.servers import NAME, TOKEN
from tests.test_docs import blocks

FIRST, SECOND = "a" * 40, "b" * 40
CARD = b"""---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: hard
  data_files:
  - {split: train, path: hard/train-*}
---
"""


def rows(label, count=3):
    return [{"question": f"{label} {n}", "answer": f"00{n}"} for n in range(count)]


def lines(label, count=3):
    return "".join(json.dumps(row) + "\n" for row in rows(label, count)).encode()


def parquet(label):
    return pd.DataFrame(rows(label)).to_parquet()


def read(text, revision=None):
    return [raw.fields for path in find_files(parse_source(str(text)), revision).files for raw in read_raw_rows(path)]


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with servers.serving(tmp_path / ".server", monkeypatch) as server:
        names = ("main/train-0", "main/train-1", "main/test-0", "hard/train-0")
        server.commits[FIRST] = {"README.md": CARD, **{f"{name}.parquet": parquet(name) for name in names}}
        yield server


@pytest.mark.parametrize("name", ["a@2", "a[1].jsonl", "a:test", "0.05", "org/sums", "a*"])
def test_a_path_that_exists_is_never_taken_for_anything_else(name):
    path = write_rows(Path(name), rows("a"))
    assert read(name) == read(f"{name}@0.5") == rows("a") and share_of(name) is None
    assert parse_source(str(parse_source(f"{name}@3"))).location == str(path.absolute())


@pytest.mark.parametrize("text", ["missing.jsonl", "data/train", "other/train.csv", "gsm8k", "x" * 5000, "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, text):
    Path("data").mkdir()
    with pytest.raises(ConfigError, match=r"does not exist\. --data takes a file, a folder"):
        read(text)
    assert not hub.asked


@pytest.mark.parametrize("weight", ["0", "-1", "1e999"])
def test_a_weight_is_positive_and_finite(weight):
    with pytest.raises(ConfigError, match="must be above 0"):
        parse_source(f"{NAME}@{weight}")


def test_a_glob_is_read_in_order_and_one_that_matches_nothing_is_told_what_there_is(tmp_path, monkeypatch):
    for name in ("b", "a", "deep/c"):
        write_rows(tmp_path / f"odd[1]/{name}.jsonl", rows(name))
    monkeypatch.chdir("odd[1]")
    assert read("*.jsonl") == rows("a") + rows("b") and len(read("**/*.jsonl")) == 9
    with pytest.raises(ConfigError, match=r"No file matches .*\*\.parquet\. .* has a\.jsonl, b\.jsonl"):
        read("*.parquet")


def test_a_folder_gives_files_of_any_kind_and_names_what_it_leaves_out(caplog):
    write_rows(Path("d[1]/a.jsonl"), rows("a"))
    Path("d[1]/b.parquet").write_bytes(parquet("b"))
    for name in ("notes.txt", "_SUCCESS", ".hidden.jsonl", "run/.lock", "run/status.json", "run/metrics.jsonl"):
        write_rows(Path("d[1]", name), rows("no"))
    for name in ("README.md", "best/.shoal-model.json", "best/config.json"):
        write_rows(Path("d[1]", name), rows("no"))
    write_rows(Path("d[1]/LICENSE_questions.jsonl"), rows("l"))
    assert read("d[1]") == rows("l") + rows("a") + rows("b")
    assert "are not read: notes.txt." in caplog.text


@pytest.mark.parametrize("folder", ["d", "d[1]"])
def test_a_folders_test_split_is_never_trained_on_unasked(caplog, folder):
    for name in ("train-0", "train-1", "test", "extra"):
        write_rows(Path(f"{folder}/{name}.jsonl"), rows(name))
    assert read(folder) == rows("train-0") + rows("train-1") and read(f"{folder}:test") == rows("test")
    assert "are not read: extra.jsonl" in caplog.text and "has the splits train, test. Only train" in caplog.text
    with pytest.raises(ConfigError, match=r"has no split 'dev'. Name one of train, test"):
        read(f"{folder}:dev")


@pytest.mark.parametrize(
    "names", ["Train Test", "trainset testset", "Train test", "myTrainingData MY_EVAL", "TRAIN/a TestSet/a"]
)
def test_a_split_is_told_however_it_is_spelled(names):
    for name, content in zip([*names.split(), "latest"], ["train", "test", "other"], strict=True):
        write_rows(Path(f"d/{name}.jsonl"), rows(content))
    assert read("d") == rows("train") and read("d:test") == rows("test")


def test_what_save_to_disk_wrote_and_a_clone_of_a_dataset(hub):
    splits = {name: datasets.Dataset.from_list(rows(name)) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda row: {"more": 1})  # which leaves its cache beside the data
    assert read("saved") == read("saved/train") == rows("train") and read("saved:test") == rows("test")
    for name, content in hub.commits[FIRST].items():
        write_rows(Path("clone", name), []).write_bytes(content)
    assert read("clone:hard") == rows("hard/train-0") and read("clone:main:test") == rows("main/test-0")


def test_a_dataset_on_the_hub_by_its_config_and_split(hub):
    assert read(f"{NAME}:main") == read(f"{NAME}:main:train") == rows("main/train-0") + rows("main/train-1")
    assert not [path for command, path, _ in hub.asked if command == "GET" and "test-0" in path]
    assert read(f"{NAME}:main:test") == rows("main/test-0")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NAME, f"has several configs. Name one of main, hard, as in {NAME}:main:train"),
        (f"{NAME}:easy:train", "has no config 'easy'. Name one of main, hard"),
        (f"{NAME}:main:dev", f"has no split 'dev'. Name one of train, test, as in {NAME}:main:train"),
        (f"{NAME}#v9:main", "has no revision v9"),
        ("org/other", "is no file or folder, and no dataset on the Hub"),
    ],
)
def test_a_wrong_name_is_told_the_choices(text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)


def test_a_gated_dataset_needs_a_token_which_no_other_url_is_sent(hub, monkeypatch):
    hub.is_gated = True
    with pytest.raises(ConfigError, match=r"is a gated dataset. Ask for access at .* `hf auth login`"):
        read(f"{NAME}:hard")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert read(f"{NAME}:hard") == rows("hard/train-0")
    with pytest.raises(ConfigError, match="answers 401"):
        read(f"{hub.url}/datasets/{NAME}/resolve/main/hard/train-0.parquet")


def test_no_datasets_own_code_is_run(hub):
    hub.commits[SECOND] = {"sums.py": b"open('ran', 'w')", "train.jsonl": lines("a")}
    with pytest.raises(ConfigError, match="a script of its own, which Shoal never runs"):
        read(NAME)
    assert not Path("ran").exists()


def test_values_stay_as_they_are_written_and_other_formats_are_converted(hub):
    hub.commits[SECOND] = {"train.csv": b"question,answer\nNA,007\n", "test.csv": b"question,answer\nq,1.50\n"}
    assert read(NAME) == [{"question": "NA", "answer": "007"}] and read(f"{NAME}:test")[0]["answer"] == "1.50"
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("rows.jsonl", lines("zipped"))
    hub.commits["c" * 40] = {"train.zip": packed.getvalue()}
    assert read(NAME) == rows("zipped")


def test_a_run_keeps_its_commit_and_resumes_without_the_hub(hub, sft, tmp_path):  # noqa: F811
    flags = ["--data", f"{NAME}:main", "--eval-data", f"{NAME}:main:test", "--schedule", "constant"]
    sft(*flags, "--steps", 1)
    assert json.loads(Path("run/identity.json").read_text())["revisions"][f"{NAME}:main"] == FIRST
    hub.commits[SECOND] = hub.commits[FIRST] | {"main/train-0.parquet": parquet("changed")}
    assert read(f"{NAME}:main")[0]["question"] == "changed 0" != read(f"{NAME}#{FIRST}:main")[0]["question"]
    (tmp_path / ".server/cache").rename("as on another machine")
    sft(*flags, "--steps", 2)
    hub.is_down = True
    sft(*flags, "--steps", 3)
    assert metrics("run", "step") == [1, 2, 3]


@pytest.mark.parametrize("is_on_hub", [False, True])
@pytest.mark.parametrize("takes_ranges", [True, False])
def test_an_interrupted_download_goes_on_where_it_stopped(hub, is_on_hub, takes_ranges):
    hub.commits[SECOND] = {"train.jsonl": lines("a", 500)}
    hub.plain["/rows.jsonl"], hub.cut_at, hub.takes_ranges = lines("a", 500), 9000, takes_ranges
    source = NAME if is_on_hub else f"{hub.url}/rows.jsonl"
    with pytest.raises(ConfigError, match=r"Cannot download .* goes on from what has arrived"):
        read(source)
    hub.cut_at, hub.asked[:] = 1 << 40, []
    assert read(source) == rows("a", 500)
    assert [asked for command, path, asked in hub.asked if path.endswith(".jsonl")][-1] == "bytes=9000-"


def test_a_url_is_fetched_again_when_it_changes_and_its_copy_stands_in_when_it_is_down(hub, caplog):
    url, hub.plain["/rows"] = f"{hub.url}/rows", lines("old")
    first = find_files(parse_source(url)).revision
    hub.plain["/rows"] = lines("new")
    assert read(url) == rows("new") and read(url, first) == rows("old")
    hub.is_down = True
    assert read(url) == rows("new") and "Using the last copy" in caplog.text
    hub.is_down, hub.plain["/rows"] = False, b"<html>Sign in"
    with pytest.raises(ConfigError, match="is a web page"):
        read(url)


def test_a_urls_secrets_are_neither_recorded_nor_shown(hub, sft, shoal):  # noqa: F811
    hub.plain["/rows.jsonl"] = lines("a")
    url = f"{hub.url}/rows.jsonl?signature=hush".replace("//", "//me:hush@")
    said = [sft("--data", url), sft("--data", url.replace("rows", "gone"), "--out", "other", expect=2)]
    shoal("report", "run")
    stored = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    assert "hush" not in repr(said) and not any(b"hush" in content for content in stored)
    assert "Give all of" in shoal("sft", "--config", "run/config.toml", expect=2).err


def test_a_folder_and_a_glob_on_s3(s3):
    import fsspec

    for name in ("train-0", "train-1", "test"):
        with fsspec.open(f"{s3.url}/data/{name}.parquet", "wb", skip_instance_cache=True) as file:
            file.write(parquet(name))
    assert read(f"{s3.url}/data") == read(f"{s3.url}/data/train-*") == rows("train-0") + rows("train-1")
    assert read(f"{s3.url}/data/test.parquet") == rows("test")
    with pytest.raises(ConfigError, match="There is no file at"):
        read(f"{s3.url}/data/*.csv")


def test_the_pages_command(hub, shoal, model):  # noqa: F811
    write_rows(Path("chats/a.jsonl"), rows("chat", 40))
    (command,) = blocks("sources", "sh")
    command = command.replace("\\\n", "").replace("openai/gsm8k", NAME)
    words = shlex.split(command.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)))
    assert "is 75.0% of the mix" in shoal(*words[1:], "--steps", 1).out
