"""GRPO as docs/grpo.md states it, a row at a time, with PyTorch and transformers alone."""

import torch


def distributions(model, prompt, tokens, temperature):
    """The log-probabilities from which each of the tokens is drawn."""
    logits = model(torch.tensor([[*prompt, *tokens]], device=model.device), use_cache=False).logits[0]
    return (logits[len(prompt) - 1 : -1].float() / temperature).log_softmax(1)


def logprobs(model, prompt, tokens, temperature):
    return distributions(model, prompt, tokens, temperature)[range(len(tokens)), tokens]


def advantages(rewards):
    rewards = torch.tensor(rewards, dtype=torch.float64)
    return ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).tolist()


def backward(model, rows, temperature, kl=0.0, low=0.2, high=0.28, cap=2.0):
    """The loss, whose gradient is left on the model. A row's `proximal` and `behaviour` default to the model's own."""
    tokens, total = sum(len(row["tokens"]) for row in rows), 0.0
    for row in rows:
        now = logprobs(model, row["prompt"], row["tokens"], temperature)
        proximal = torch.as_tensor(row.get("proximal") or now.detach())
        importance = (proximal - torch.as_tensor(row.get("behaviour", proximal))).exp().clamp(max=cap)
        ratio, advantage = (now - proximal).exp(), row["advantage"]
        losses = -importance * torch.min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
        if kl:
            drift = torch.as_tensor(row["reference"]) - now
            losses = losses + kl * (drift.exp() - drift - 1)
        (losses.sum() / tokens).backward()
        total += losses.sum().item() / tokens
    return total
