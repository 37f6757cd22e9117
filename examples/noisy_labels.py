"""A recipe of your own: generalized cross-entropy (Zhang and Sabuncu, 2018), for data with wrong labels.

Cross-entropy pulls hardest on the tokens that the model finds least likely, which are often the mistakes. This loss,
(1 - p**q) / q, scales each token's gradient by p**q. As q nears 0 it becomes cross-entropy.

Three in ten of the labels below are wrong. Expect the right held-out answers to end with a mean token probability of
about 0.8 at q=0.01, and about 0.9 at q=0.7. It takes a few minutes on a CPU.
"""

import random
from dataclasses import dataclass

import torch

from shoal.recipes import Recipe, TrainConfig, run_recipe


@dataclass(frozen=True, kw_only=True)
class Settings(TrainConfig):
    q: float = 0.7


def generalized_cross_entropy(logprobs, rows, q):
    tokens = torch.cat(logprobs)  # the log-probability of each target token of the micro-batch
    losses = -torch.expm1(q * tokens) / q
    return losses.sum(), len(tokens), {"probability": tokens.exp().sum()}


ROBUST = Recipe("robust", generalized_cross_entropy, config=Settings)

WORDS = {
    "animal": ["dog", "cat", "horse", "tiger", "rabbit", "sheep", "wolf", "mouse"],
    "fruit": ["apple", "pear", "banana", "cherry", "mango", "lemon", "peach", "plum"],
}


def questions(count, wrong):
    chance = random.Random(count)
    for _ in range(count):
        right, other = chance.sample(list(WORDS), 2)
        label = other if chance.random() < wrong else right
        yield {"prompt": f"Animal or fruit: {chance.choice(WORDS[right])}", "completion": label}


if __name__ == "__main__":
    for q in (0.01, 0.7):
        run = run_recipe(
            ROBUST,
            model="HuggingFaceTB/SmolLM2-135M-Instruct",
            data=list(questions(240, wrong=0.3)),
            eval_data=list(questions(16, wrong=0)),
            out=f"runs/robust-{q}",
            lora=8,
            lr=1e-3,
            q=q,
        )
        print(f"q={q}: the right answers have a mean token probability of {run.metrics['eval_probability']:.2f}")
