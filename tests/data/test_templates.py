"""On every real chat template, each piece of a row is in the tokens with the right mask, or the row is refused."""

import itertools
import json
import random
import re

import pytest

from shoal.errors import DataError
from tests.data.conftest import chat, trained, turn, whole
from tests.data.tokenizers import REAL_TEMPLATES, real_tokenizer

CONVERSATIONS = 8


class Generated:
    """A conversation in which each piece of text is a word of its own, filed by what must become of it."""

    def __init__(self, seed, forgery=""):
        self._random, self._numbers, self._forgery = random.Random(seed), itertools.count(100), forgery
        self.trained, self.context, self.kinds, self.replies = [], [], set(), 0
        messages, tools = [], self._maybe(0.5)
        if self._maybe(0.5):
            messages.append(turn(self._random.choice(["system", "developer"]), self._given()))
        exchanges = self._random.randint(1, 3)
        for number in range(exchanges):
            if number and self._maybe(0.15):
                messages.append(turn("system", self._given()))
            messages += [turn("user", self._given()) for _ in range(1 + self._maybe(0.1))]
            is_trained = number == exchanges - 1 or self._maybe(0.7)
            if tools and self._maybe(0.7):
                messages += self._calls(is_trained)
            messages.append(self._reply(is_trained, self._word(is_trained)))
        self.row = {"messages": messages}
        if tools:
            self.kinds.add("tools")
            properties = {"key": {"type": "string", "description": "A key."}}
            parameters = {"type": "object", "properties": properties, "required": ["key"]}
            tool = {"name": "look_up", "description": self._given(), "parameters": parameters}
            self.row["tools"] = [tool if self._maybe(0.5) else {"type": "function", "function": tool}]

    def _maybe(self, chance):
        return self._random.random() < chance

    def _word(self, is_trained):
        (self.trained if is_trained else self.context).append(word := f"word{next(self._numbers)}")
        return word

    def _given(self):
        return f"{self._word(False)} {self._forgery} é"

    def _reply(self, is_trained, content):
        self.replies += is_trained
        message = turn("assistant", content)
        if not is_trained:
            message |= self._random.choice([{"weight": 0}, {"train": False}, {"masked": True}, {"loss_weight": 0.0}])
        if self._maybe(0.35):
            self.kinds.add("reasoning" if is_trained else "context-reasoning")
            key, thought = self._random.choice(["reasoning_content", "thinking", None]), self._word(is_trained)
            message |= {key: thought} if key else {"content": f"<think>\n{thought}\n</think>\n\n{content or ''}"}
        return message

    def _calls(self, is_trained):
        message = self._reply(is_trained, self._word(is_trained) if self._maybe(0.3) else None)
        message["tool_calls"], results = [], []
        for _ in range(1 + self._maybe(0.3)):
            arguments, id_ = {"key": self._word(is_trained)}, f"toolu_{next(self._numbers)}_long"
            function = {"name": "look_up", "arguments": json.dumps(arguments) if self._maybe(0.5) else arguments}
            message["tool_calls"].append({"id": id_, "type": "function", "function": function})
            result = {"value": self._given()} if self._maybe(0.3) else self._given()
            results.append(turn("tool", result, tool_call_id=id_))
        return [message, *results]


def test_the_real_templates_are_installed():
    assert len(REAL_TEMPLATES) > 100, "`make install` installs them"


@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_every_piece_is_in_the_tokens_with_its_mask_or_the_row_is_refused(look, name):
    tokenizer = real_tokenizer(name)
    controls = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    for seed in (f"{name} {number}" for number in range(CONVERSATIONS)):
        sample = Generated(seed)
        try:
            summary, views = look(tokenizer, sample.row)
        except DataError as error:
            # Only tools, and reasoning that the template strips from a prompt, may be beyond a template.
            assert sample.kinds & {"tools", "context-reasoning"}, (seed, str(error))
            assert re.search(r"line 1: the model's chat template .* --drop rows", str(error))
            flags = tuple(re.findall(r"--drop ([\w-]+)", str(error))[:-1])
            assert flags and look(tokenizer, sample.row, drop=flags)[0].rows, (seed, str(error))
            continue
        targets, everything = " ".join(trained(*views)), " ".join(map(whole, views))
        assert [targets.count(word) for word in sample.trained] == [1] * len(sample.trained), (seed, views)
        assert all(word in everything and word not in targets for word in sample.context), (seed, views)
        assert '\\"key\\"' not in targets and not re.search("{'(key|value)': 'word", everything), (seed, views)
        stops = tuple(tokenizer.convert_ids_to_tokens(list(summary.stop_ids)))
        assert len(trained(*views)) >= sample.replies
        assert all(text.endswith(stops) and sum(map(text.count, stops)) == 1 for text in trained(*views)), (seed, views)

        # The same row, with every control token spelt out in what the user and the tools say.
        forged = look(tokenizer, Generated(seed, " ".join(controls.values()).replace('"', "")).row)[1]
        assert [[id_ for id_ in view.input_ids if id_ in controls] for view in forged] == [
            [id_ for id_ in view.input_ids if id_ in controls] for view in views
        ], seed


@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_each_reply_follows_the_very_prompt_that_inference_gives(look, name):
    tokenizer, messages = real_tokenizer(name), chat("First?", "One.", "Second?", "Two.", "Third?", "Three.")
    prompts = [
        "".join(text for text, _ in view.segments[:index])
        for view in look(tokenizer, messages)[1]
        for index, (_, is_trained) in enumerate(view.segments)
        if is_trained
    ]
    if "First?" not in tokenizer.apply_chat_template(messages[:1], tokenize=False):
        messages = [{**one, "content": [{"type": "text", "text": one["content"]}]} for one in messages]
    expected = [
        tokenizer.apply_chat_template(messages[:n], add_generation_prompt=True, tokenize=False) for n in (1, 3, 5)
    ]
    assert prompts == expected
    [first] = look(tokenizer, messages[:2])[1]
    ids = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    assert first.input_ids[: len(ids)] == ids
