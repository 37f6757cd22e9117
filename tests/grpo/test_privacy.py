"""What a run keeps of the user's data, and who can read it."""

import json
import os
import random
import stat
import tempfile
from pathlib import Path

import pytest

from shoal._base.permissions import restrict_copies
from shoal._data.options import DataOptions
from shoal._data.prompt_rows import PromptRow, prepare_prompts
from shoal.rollouts import columns_in_use, parse_rewards
from tests.data.tokenizers import family_tokenizer


@pytest.fixture
def customers(tmp_path):
    rows = ({"prompt": f"{n} + 1", "Bonus": n, "email": f"customer{n}@example.com"} for n in range(4))
    (path := tmp_path / "customers.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    path.chmod(0o600)
    return path


def test_a_run_copies_no_unused_column_and_opens_nothing_to_others(grpo, customers, tmp_path):
    code = "def f(completions, **row):\n    return [len(set(one)) + row['bonus'][0] for one in completions]\n"
    (tmp_path / "mine.py").write_text(code)
    grpo("--data", customers, "--eval-data", customers, "--reward", f"{tmp_path}/mine.py:f", "--steps", 1)
    run = tmp_path / "run"
    assert not [path for path in run.rglob("*") if path.is_file() and b"@example.com" in path.read_bytes()]
    copies = [*(run / ".tokens").glob("*/**/*"), *(run / "samples").iterdir(), run / "samples"]
    assert {path.name for path in copies} >= {"rows.bin", "step-00000001.jsonl", "eval-00000001.jsonl"}
    assert not [path for path in copies if path.stat().st_mode & 0o077]


def test_a_file_is_the_same_data_whichever_columns_are_stored(customers, tmp_path):
    tokenizer = family_tokenizer("chatml")
    whole, narrow = (
        prepare_prompts(customers, tokenizer, DataOptions(), tmp_path / "cache", lambda _: None, columns=columns)
        for columns in (None, {"bonus"})
    )
    assert PromptRow.decode(narrow.row(2)) == PromptRow("2 + 1", None, {"bonus": 2})
    assert "email" in PromptRow.decode(whole.row(2)).columns
    assert narrow.digest == whole.digest == json.loads((whole.folder / "manifest.json").read_text())["digest"]


@pytest.mark.parametrize(
    ("code", "columns"),
    [
        ("def f(completions, Tests, *, level=1): ...", {"completions", "tests", "level"}),
        ("async def f(completions, **kwargs): ...", {"completions"}),
        ("def f(**row): return row['completions'], row.get('Level', 1)", {"completions", "level"}),
        ("def f(**row): return [row['a'] for _ in (lambda: row.pop('b'))()]", {"a", "b"}),
        ("def f(completions):\n    f = 0\nclass Other:\n    def f(self, email): ...", {"completions"}),
        ("from math import *\ndef f(email): ...\ndef f(completions): ...", {"completions"}),
        ("def f(completions): ...\ndef wrap():\n    global f\n    f = g", None),
        ("def f(**row): return g(**row)", None),
        ("def f(**row): return row[NAME]", None),
        ("def f(**row): return 'level' in row", None),
        ("def f(**row): return locals()", None),
        ("@logged\ndef f(completions): ...", None),
        ("def f(completions): ...\nf = wrapped(f)", None),
        ("def f(completions): ...\nfrom other import *", None),
        ("def f(completions): ...\nglobals().update(others)", None),
        ("if fast:\n    def f(completions): ...\nelse:\n    def f(completions, tests): ...", None),
        ("from other import g as f", None),
        ("class f: ...", None),
    ],
)
def test_a_column_is_left_out_only_if_the_reward_cannot_read_it(tmp_path, code, columns):
    (tmp_path / "mine.py").write_text(code)
    assert columns_in_use(parse_rewards(["number", f"trl:{tmp_path}/mine.py:f"])) == columns


def test_a_folder_of_copies_that_is_a_link_is_closed_too(customers, tmp_path):
    (target := tmp_path / "other disk").mkdir(0o755)
    (tmp_path / "samples").symlink_to(target)
    restrict_copies(tmp_path / "samples", customers)
    assert not target.stat().st_mode & 0o077


@pytest.mark.parametrize("seed", range(3))
def test_whoever_can_read_a_copy_can_read_its_source(seed):
    def may(path, groups, bit):
        status = path.stat()
        return status.st_mode >> (3 if status.st_gid in groups else 0) & bit

    def reads(path, groups):
        return may(path, groups, stat.S_IROTH) and all(may(one, groups, stat.S_IXOTH) for one in path.parents)

    chance, shared = random.Random(seed), 0
    gids = [os.getegid(), 4321] if os.geteuid() == 0 else [os.getegid()]
    for _ in range(100):
        with tempfile.TemporaryDirectory(dir="/tmp") as root:  # pytest's own folder is private
            Path(root).chmod(0o755)
            source, copy = Path(root, "data/rows.jsonl"), Path(root, "copies/rows.bin")
            for path in (source, copy):
                path.parent.mkdir()
                path.touch()
            for path, mode in ((copy, 0o666), (copy.parent, 0o777)):
                path.chmod(mode)
            for path, modes in ((source, [0o600, 0o640, 0o604, 0o644]), (source.parent, [0o700, 0o750, 0o705, 0o755])):
                os.chown(path, -1, chance.choice(gids))
                path.chmod(chance.choice(modes))
            restrict_copies(copy.parent, source)
            assert not copy.stat().st_mode & 0o077 & ~source.stat().st_mode
            for groups in ([], gids[:1], gids[1:], gids):
                assert reads(source, groups) or not reads(copy, groups)
            shared += bool(reads(copy, []))
    assert shared, "a copy of a public file is public"
