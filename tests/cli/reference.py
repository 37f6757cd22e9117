"""Fine-tuning as one would write it with PyTorch and transformers alone. It imports nothing of Shoal's."""

import itertools
import json
import math

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)


def encode(name, path, limit=None):
    """Each row's ids and labels, for a template whose turns end with the EOS token."""
    tokenizer, rows = AutoTokenizer.from_pretrained(name), []
    with path.open() as lines:
        for row in map(json.loads, itertools.islice(lines, limit)):
            chat = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
            ids = tokenizer.apply_chat_template(chat, return_dict=False)
            start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False))
            end = ids.index(tokenizer.eos_token_id, start) + 1
            rows.append((torch.tensor(ids), torch.tensor([-100] * start + ids[start:end] + [-100] * (len(ids) - end))))
    return rows


def mean_loss(model, rows):
    """The mean over the rows' targets. It leaves its gradient on the model, if gradients are on."""
    targets, total = sum(int((labels != -100).sum()) for _, labels in rows), 0.0
    for ids, labels in rows:
        logits = model(ids[None]).logits[0]
        loss = torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum") / targets
        if loss.requires_grad:
            loss.backward()
        total += loss.item()
    return total


def train(model, rows, *, steps, batch_size, lr, warmup=0, weight_decay=0.0):
    """Trains on the rows in order, with clipping at 1 and cosine decay. Returns each step's loss."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=lr)

    def factor(step):
        if step < warmup:
            return (step + 1) / (warmup + 1)
        return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2

    schedule, losses = torch.optim.lr_scheduler.LambdaLR(optimizer, factor), []
    batches = itertools.cycle([rows[start : start + batch_size] for start in range(0, len(rows), batch_size)])
    for batch in itertools.islice(batches, steps):
        losses.append(mean_loss(model, batch))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return losses
