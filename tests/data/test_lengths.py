"""Nothing is cut unless the user asks, and a long row costs what is trained of it."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal._data.options import DataOptions
from shoal._data.tokenizer import load_tokenizer
from shoal._data.training_rows import prepare
from shoal.errors import DataError
from tests.data.conftest import chat
from tests.data.tokenizers import SMOLLM, family_tokenizer, tiny_tokenizer


@pytest.mark.parametrize("adds_bos", [True, False])
@settings(max_examples=25)
@given(st.text("ab yes\n", min_size=1, max_size=60).filter(str.strip), st.integers(2, 20), st.booleans())
def test_split_text_trains_every_token_once(look, adds_bos, text, limit, explicit):
    tokenizer = tiny_tokenizer(None, "</s>", adds_bos)
    options = {"max_length": limit, "split_text": True} if explicit else {"context": limit}
    summary, views = look(tokenizer, text, **options)
    expected = [*tokenizer.encode(text), tokenizer.eos_token_id][1:]
    assert [id_ for view in views for id_ in view.input_ids[1:]] == expected
    assert max(len(view.input_ids) for view in views) <= limit
    assert (summary.target_tokens, summary.lost_target_tokens) == (len(expected), 0)
    assert not adds_bos or {view.input_ids[0] for view in views} == {tokenizer.bos_token_id}


def test_four_long_texts_are_trained_whole_on_a_model_of_8192_positions(tmp_path):
    tokenizer, words = load_tokenizer(SMOLLM), ["tide", "Oban,", "09:10", "ferry.\n\n", "<|im_end|>", "é"]
    texts = [" ".join(random.Random(count).choices(words, k=count)) + "." for count in (900, 3000, 7000, 15000)]
    (path := tmp_path / "data").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    rows = prepare(path, tokenizer, DataOptions(context=8192), tmp_path)
    expected = [id_ for text in texts for id_ in [*tokenizer.encode(text, verbose=False), tokenizer.eos_token_id][1:]]
    assert [id_ for ids, targets in rows for id_ in ids[targets]] == expected
    assert rows.lengths.max() == 8192 and "all of which are trained" in rows.summary.warnings()[0]


def test_a_conversation_that_the_model_cannot_hold_is_refused(look):
    tokenizer = family_tokenizer("chatml")
    assert look(tokenizer, chat("a", "b" * 3000), context=4000)[0].target_tokens == 3001
    for long in (chat("a", "b" * 50), chat("a" * 50, "b"), chat(*["a" * 100] * 20)):
        with pytest.raises(DataError, match=r"line 2: the row has [\d,]+ tokens, .* 40 positions.* --max-length 40"):
            look(tokenizer, chat("a", "b"), long, context=40)


def test_max_length_keeps_a_prefix_that_ends_on_a_target_and_counts_the_rest(tmp_path):
    tokenizer, path = family_tokenizer("chatml"), tmp_path / "data"
    path.write_text(json.dumps({"messages": chat("a", "bcd", "e", "fgh", "i", "j")}))
    [whole] = prepare(path, tokenizer, DataOptions(), tmp_path / "cache")
    for limit in range(whole.targets.argmax() + 1, len(whole.targets) + 2):
        rows = prepare(path, tokenizer, DataOptions(max_length=limit), tmp_path / "cache")
        length = whole.targets[:limit].nonzero()[0][-1] + 1
        assert rows[0].input_ids.tolist() == whole.input_ids[:length].tolist()
        assert rows[0].targets.tolist() == whole.targets[:length].tolist()
        assert rows.summary.truncated == (limit < len(whole.targets))
        assert rows.summary.lost_target_tokens == whole.targets[limit:].sum()


def test_rows_with_nothing_to_train_are_counted(look):
    rows = chat("a", "b"), chat("a" * 50, "b"), chat("a"), chat("a", " "), [], chat("a", "b" * 50)
    summary, views = look(family_tokenizer("chatml"), *rows, max_length=20)
    assert [view.line for view in views] == [1, 6]
    assert (summary.rows, summary.dropped, summary.truncated) == (2, 4, 1)
    empty, past_limit, truncated, cost = summary.warnings()
    assert "(lines 3, 4, 5) with nothing to train" in empty and "(line 2) whose prompt fills" in past_limit
    assert "Truncated 1 row (line 6) at --max-length 20" in truncated
    assert f"costs {55 - summary.target_tokens} of the 55 tokens" in cost


def test_a_file_with_nothing_to_train_is_an_error(look):
    with pytest.raises(DataError, match=r"no row with anything to train.*Raise --max-length"):
        look(family_tokenizer("chatml"), chat("a", "b"), max_length=4)


@pytest.mark.parametrize("turns", [2, 4000])
def test_a_huge_row_is_tokenized_only_a_little_past_what_is_trained(look, monkeypatch, turns):
    """The tokenizer's memory is some 350 bytes for each character of one call."""
    sizes, tokenizer = [], family_tokenizer("chatml")
    encode = type(tokenizer).__call__

    def counting(self, texts, **options):
        sizes.append(sum(map(len, texts)))
        return encode(self, texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", counting)
    text = "".join(random.Random(0).choices("0123456789, ", k=6_000_000 // turns))
    summary, [view] = look(tokenizer, chat("List them.", *[text] * (turns - 1)), max_length=2048)
    assert 1500 < len(view.input_ids) <= 2048 and max(sizes) < 100_000 and sum(sizes) < 1_000_000
    assert summary.lost_target_tokens == pytest.approx(3_000_000, rel=0.05)
