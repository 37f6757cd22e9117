import json

import pytest

from shoal._data.options import DataOptions
from shoal._data.training_rows import inspect


def trained(*views) -> list[str]:
    return [text for view in views for text, is_trained in view.segments if is_trained]


def whole(view) -> str:
    return "".join(text for text, _ in view.segments)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*contents):
    return [turn("assistant" if index % 2 else "user", text) for index, text in enumerate(contents)]


@pytest.fixture(scope="module")
def look(tmp_path_factory):
    """`look(tokenizer, *rows, **options)` gives the summary and the sequences. A row may be a text or messages."""
    path = tmp_path_factory.mktemp("rows") / "data.jsonl"

    def look(tokenizer, *rows, **options):
        records = (
            row if isinstance(row, dict) else {"text" if isinstance(row, str) else "messages": row} for row in rows
        )
        path.write_text("\n".join(map(json.dumps, records)))
        return inspect(path, tokenizer, DataOptions(**options), limit=1000)

    return look
