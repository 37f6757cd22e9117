"""What rewards read of a completion's tokens."""

import copy

import pytest

from shoal.rewards import number
from shoal.rollouts import Episode
from shoal.rollouts._scoring.texts import ReplyDecoder
from tests.data.tokenizers import family_tokenizer


@pytest.fixture
def tokenizer():
    tokenizer = copy.deepcopy(family_tokenizer("chatml"))
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    tokenizer.add_tokens(["<plain>"])
    return tokenizer


def reply(tokenizer, text, parses=False):
    tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    return ReplyDecoder(tokenizer, tokens[-1:], parses=parses).reply(Episode([], tokens))


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("[THINK]3+4[/THINK]7", "3+4\n7"),
        ("[THINK]3+4[/THINK][THINK][/THINK]\n7", "3+4\n7"),
        ("[THINK]is it 1[/THINK] 14/2", "is it 1\n 14/2"),
        ("[THINK][/THINK]7[THINK]", "7"),
        ("é<plain> 7", "é<plain> 7"),
    ],
)
def test_dropping_special_tokens_joins_nothing(tokenizer, written, read):
    assert reply(tokenizer, written).text == read and number([read], ["7"]) == [1]


def test_an_id_that_the_tokenizer_lacks_joins_nothing_and_a_cut_completion_keeps_its_last_token(tokenizer):
    four, seven = tokenizer.convert_tokens_to_ids(["4", "7"])
    completion = Episode([], [four, len(tokenizer), seven], truncated=True)
    assert ReplyDecoder(tokenizer, [], parses=True).reply(completion).text == "4\n7"


def test_a_tokenizer_with_a_response_template_parses_the_message(tokenizer):
    fields = {"reasoning_content": {"open": "[THINK]", "close": "[/THINK]"}, "content": {"close": tokenizer.eos_token}}
    tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor": "assistant\n", "fields": fields}
    found = reply(tokenizer, "[THINK]3+4[/THINK]7", parses=True)
    assert found.transcript == [{"role": "assistant", "reasoning_content": "3+4", "content": "7"}]
    assert found.tokens[-1] == tokenizer.eos_token_id
