"""Fine-tuning a language model on GSM8K in plain PyTorch, for a peer that has no trainer of its own."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer


@dataclass(frozen=True)
class LanguageModel:
    """Each of two replicas has one row a step, as with `shoal sft --batch-size 2`."""

    name: str
    data: Path
    steps: int = 3000
    kill_step: int | None = None

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32).train()
        return model, torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def stepper(self, replica: int) -> Any:
        """Returns a function of the model and the step, which gives the mean loss and the tokens of the row."""
        tokenizer, lines = AutoTokenizer.from_pretrained(self.name), self.data.read_text().splitlines()

        def loss_of(model: nn.Module, step: int) -> tuple[Tensor, float]:
            row = json.loads(lines[2 * step + replica])
            turns = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
            prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
            ids = torch.tensor([tokenizer.apply_chat_template(turns)["input_ids"]])
            logits = model(ids, use_cache=False, logits_to_keep=ids.shape[1] - len(prompt) + 1).logits
            return nn.functional.cross_entropy(logits[0, :-1], ids[0, len(prompt) :]), ids.shape[1]

        return loss_of
