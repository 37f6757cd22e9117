import collections

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import TopPLogitsWarper

from shoal._lm import TargetLoss, load_model, named_parameters, pack, streaming_weights, without_dropout
from shoal.rollouts import Episode, Request, StopRule
from shoal.rollouts._frozen_model import FrozenModel
from shoal.rollouts._model_sampler import ModelSampler, draw, keep_top_p
from shoal.rollouts._rows import with_prompt
from tests.data.tokenizers import SMOLLM, family_tokenizer
from tests.engine.models import FAMILIES, VOCABULARY, tiny_model
from tests.grpo import reference
from tests.grpo.conftest import sample

STOPS = range(3, 15)


def ask(prompt, count, seed, temperature, new_tokens, top_p=1.0, stop=None):
    seeds = [[7, seed, number] for number in range(count)]
    return Request(prompt, seeds, temperature, top_p, new_tokens, stop or StopRule(STOPS))


def requests(lengths=(5, 9, 1, 3), count=3, temperature=0.7, new_tokens=9, **more):
    prompts = [np.random.RandomState(length).randint(15, VOCABULARY, length).tolist() for length in lengths]
    return [ask(prompt, count, n, temperature, new_tokens, **more) for n, prompt in enumerate(prompts)]


def row(prompt, completion):
    return with_prompt(Episode(prompt, completion.tokens, [True] * len(completion.tokens)))


def tokens_of(groups):
    return [[one.tokens for one in group] for group in groups]


@pytest.fixture(scope="module")
def model():
    return tiny_model().eval()


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_log_probabilities_are_the_plain_models_and_the_trainers_at_the_temperature(family):
    ours, plain, asked = tiny_model(family).eval(), tiny_model(family).eval(), requests(new_tokens=7)
    groups = sample(ModelSampler(ours, "float32", 7, 12), asked)
    scorer = TargetLoss(ours, temperature=0.7)
    for request, group in zip(asked, groups, strict=True):
        batch = pack([row(request.prompt, one) for one in group])
        for one, trainers in zip(group, scorer.score(ours, batch, summed=False).split(batch.counts), strict=True):
            expected = reference.distributions(plain, request.prompt, one.tokens, 0.7)
            assert one.logprobs == pytest.approx(expected[range(len(one.tokens)), one.tokens].tolist(), abs=1e-4)
            assert one.logprobs == pytest.approx(trainers.tolist(), abs=1e-4)
            assert one.entropy == pytest.approx(-(expected.exp() * expected).sum().item(), abs=1e-3)


@pytest.mark.parametrize("temperature", [pytest.param(1.0, marks=pytest.mark.slow), 0.7])
@torch.no_grad()
def test_a_real_models_sampler_and_trainer_agree(temperature):
    model = load_model(SMOLLM, device=torch.device("cpu"), dtype="float32")
    without_dropout(model)
    request = ask([1, 4093, 198, 1780, 314, 216, 35, 47, 2, 198, 1, 520, 9531, 198], 3, 0, temperature, 6)
    (group,) = sample(ModelSampler(model, "float32", 8, 64), [request])
    batch = pack([row(request.prompt, one) for one in group])
    trainers = TargetLoss(model, temperature=temperature).score(model, batch, summed=False)
    assert [value for one in group for value in one.logprobs] == pytest.approx(trainers.tolist(), abs=1e-4)


@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_streamed_weights_give_the_plain_product_and_leave_the_layer_as_it_was(bias):
    layer = torch.nn.Linear(256, 300, bias=bias)
    for inputs in (torch.randn(1, 3, 256), torch.randn(2, 9, 256), torch.randn(256, 16).T, torch.randn(1, 0, 256)):
        layer.weight.mul_(1.1)
        with streaming_weights(layer):
            streamed = layer(inputs)
        torch.testing.assert_close(streamed, layer(inputs), rtol=0, atol=1e-5)
    assert "forward" not in vars(layer)


@settings(max_examples=12)
@given(rows=st.integers(1, 13), prompt_tokens=st.integers(1, 20), order=st.permutations(range(4)))
def test_a_rows_tokens_do_not_depend_on_what_is_sampled_beside_it(model, rows, prompt_tokens, order):
    asked = [requests()[place] for place in order]
    sampler = ModelSampler(model, "float32", rows, prompt_tokens)
    assert tokens_of(sample(sampler, asked)) == [tokens_of(sample(sampler, [one]))[0] for one in asked]


def test_every_stop_token_ends_a_row_and_is_kept_and_the_rest_are_cut(model):
    rows = [one for group in sample(ModelSampler(model, "float32", 64, 64), requests(count=16)) for one in group]
    assert not any(token in STOPS for one in rows for token in one.tokens[:-1])
    assert len({one.tokens[-1] for one in rows} & set(STOPS)) > 3
    assert {len(one.tokens) for one in rows if one.tokens[-1] not in STOPS} == {9}


def test_a_prompt_is_computed_once_and_finished_rows_give_their_places_to_others(model):
    sampler, asked = ModelSampler(model, "float32", 8, 64), requests((11, 12, 13, 14, 15, 16), 2, new_tokens=20)
    inputs, logits = [], []
    with (
        model.model.norm.register_forward_hook(lambda _, __, output: inputs.append(output.shape[1])),
        model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output.shape[1])),
    ):
        lengths = [len(one.tokens) for group in sample(sampler, asked) for one in group]
    assert sum(inputs) <= sum(len(one.prompt) + 1 for one in asked) + sum(lengths) - len(lengths)
    assert sum(logits) == len(asked) + sum(lengths) - len(lengths) and max(logits) <= 8
    in_turn = max(lengths[:8]) + max(lengths[8:])
    assert len(inputs) < in_turn


def test_a_sampler_takes_other_weights_and_copies_none_of_its_own(model):
    other = tiny_model().eval()
    torch.nn.init.normal_(other.lm_head.weight)
    sampler, own = ModelSampler(other, "float32", 8, 64), named_parameters(other)
    loss = other.lm_head.weight.square().sum()
    sampler.load([own])
    loss.backward()  # which autograd refuses after a write to the weight
    sampler.load([{name: one.flatten() for name, one in named_parameters(model).items()}])
    assert sample(sampler, requests()) == sample(ModelSampler(model, "float32", 8, 64), requests())


@torch.no_grad()
def test_a_frozen_model_scores_only_the_tokens_in_the_loss_mask(model):
    episodes = [Episode([1, 2], [5, 6, 7, 8, 9], [True, True, False, False, True]), Episode([1, 3], [6], [True])]
    episodes += [Episode([1, 2], [7], [True])]
    nothing, *scores = FrozenModel(model, "float32", 0.7, 6).logprobs([Episode([1]), *episodes])
    assert nothing == []
    for episode, found in zip(episodes, scores, strict=True):
        expected = reference.logprobs(tiny_model().eval(), episode.prompt, episode.tokens, 0.7)[episode.loss_mask]
        assert found == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("top_p", [1e-6, 0.3, 0.9, 0.9999])
@pytest.mark.parametrize("spread", [0.1, 5])
def test_top_p_keeps_the_tokens_that_transformers_keeps(top_p, spread):
    logprobs = (spread * torch.randn(4, 3000, generator=torch.Generator().manual_seed(0)).double()).log_softmax(1)
    expected = TopPLogitsWarper(top_p)(None, logprobs).log_softmax(1)
    torch.testing.assert_close(keep_top_p(logprobs, torch.full((4, 1), top_p, dtype=torch.float64)), expected)


@torch.no_grad()
def test_under_top_p_a_tokens_log_probability_is_that_with_which_it_was_drawn(model):
    asked = requests(top_p=0.5)
    for request, group in zip(asked, sample(ModelSampler(model, "float32", 8, 64), asked), strict=True):
        for one in group:
            kept = TopPLogitsWarper(0.5)(None, reference.distributions(model, request.prompt, one.tokens, 0.7))
            assert one.logprobs == pytest.approx(kept.log_softmax(1)[range(len(kept)), one.tokens].tolist(), abs=1e-4)


@settings(max_examples=60)
@given(text=st.text("ab é\n<", min_size=1, max_size=20), stop=st.text("ab é\n<", min_size=1, max_size=3))
def test_a_stop_text_ends_a_turn_at_the_first_token_that_completes_it(text, stop):
    tokenizer = family_tokenizer("chatml")
    tokens, rule = tokenizer.encode(text, add_special_tokens=False), StopRule([], [stop, "never"], tokenizer)
    ends = range(1, len(tokens) + 1)
    expected = next((end for end in ends if stop in tokenizer.decode(tokens[:end])), None)
    assert next((end for end in ends if rule.is_met(tokens[:end])), None) == expected


def test_requests_that_come_late_and_are_longer_join_those_under_way(model):
    sampler, asked = ModelSampler(model, "float32", 8, 64), requests((2, 9, 20, 31, 4))
    assert tokens_of(sample(sampler, asked, one_at_a_time=True)) == tokens_of(sample(sampler, asked))


def test_the_models_own_generation_defaults_change_nothing(model):
    opinionated = tiny_model().eval()
    opinionated.generation_config.update(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=5.0)
    ours, theirs = (sample(ModelSampler(one, "float32", 8, 64), requests()) for one in (model, opinionated))
    assert ours == theirs and len({tuple(one.tokens) for one in ours[0]}) == 3


def test_temperature_0_is_transformers_greedy_search(model):
    asked = requests(count=1, temperature=0)
    for request, (ours,) in zip(asked, sample(ModelSampler(model, "float32", 8, 64), asked), strict=True):
        theirs = tiny_model().generate(torch.tensor([request.prompt]), max_new_tokens=9, eos_token_id=list(STOPS))
        assert ours.tokens == theirs[0, len(request.prompt) :].tolist()


def test_tokens_are_drawn_in_proportion_and_never_without_a_chance():
    chances, draws = torch.tensor([0.0, 0.5, 0.02, 0.0, 0.18, 0.0, 0.25, 0.0, 0.0, 0.05, 0.0]), 20_000
    counts = collections.Counter(draw(chances.expand(draws, -1), [np.random.RandomState(0)] * draws)[:, 0].tolist())
    assert set(counts) == {1, 2, 4, 6, 9}
    assert [counts[token] / draws for token in range(11)] == pytest.approx(chances.tolist(), abs=0.01)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_bfloat16_stays_near_float32(device):
    ours, plain, asked = tiny_model().eval().to(device), tiny_model().eval(), requests()
    for request, group in zip(asked, sample(ModelSampler(ours, "bfloat16", 7, 12), asked), strict=True):
        for one in group:
            expected = reference.logprobs(plain, request.prompt, one.tokens, 0.7)
            assert one.logprobs == pytest.approx(expected.tolist(), abs=0.1)
