"""Training as one would write it with PyTorch and transformers alone. It imports nothing of Shoal's."""

import torch
from transformers import AutoModelForCausalLM

LR, WEIGHT_DECAY, MAX_NORM = 1e-3, 0.1, 0.5
# Adam turns the rounding of a gradient near 0 into a step of up to LR * rounding / EPS, in any implementation.
EPS = 1e-6


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)


def make_batch(seed, rows=7, vocabulary=96):
    """Rows of unequal length. Some begin alike, one has no target, and the padding id turns up."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(6, 20, (rows,), generator=generator).tolist()
    ids = [torch.randint(vocabulary, (length,), generator=generator) for length in lengths]
    masks = [(torch.rand(length, generator=generator) < 0.7).long() for length in lengths]
    for row, mask in zip(ids, masks, strict=True):
        row[:3], mask[:4], mask[-2] = torch.tensor([5, 0, vocabulary - 1]), 0, 1
    masks[-1].zero_()
    return {"input_ids": ids, "loss_mask": masks, "advantage": torch.randn(rows, generator=generator).tolist()}


def log_probabilities(model, batch):
    return [
        model(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        for ids in batch["input_ids"]
    ]


def cross_entropy(logprobs, rows):
    masks = [mask[1:] for mask in rows["loss_mask"]]
    return -sum((row * mask).sum() for row, mask in zip(logprobs, masks, strict=True)), sum(map(torch.sum, masks))


def policy_loss(logprobs, rows):
    """Not linear in the log-probabilities, and weighted by rows."""
    terms = zip(logprobs, rows["loss_mask"], rows["advantage"], strict=True)
    return sum(advantage * (row.mul(0.3).exp() * mask[1:]).sum() for row, mask, advantage in terms), len(logprobs)


def backward(model, batch, loss_fn=cross_entropy):
    model.zero_grad()
    loss, weight = loss_fn(log_probabilities(model, batch), batch)
    (loss / weight).backward()
    return (loss / weight).item()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def train(model, batches, rates=None, loss_fn=cross_entropy):
    """Clipped AdamW steps. Returns each one's loss and gradient norm."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer, figures = torch.optim.AdamW(groups, eps=EPS), []
    for batch, rate in zip(batches, rates or [LR] * len(batches), strict=True):
        for group in optimizer.param_groups:
            group["lr"] = rate
        figures.append((backward(model, batch, loss_fn), torch.nn.utils.clip_grad_norm_(trained, MAX_NORM).item()))
        optimizer.step()
    return figures
