"""What all of TRL's sides share."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback, TrainerState, TrainingArguments

from benchmarks.journal import Journal

_ON_GPU = torch.cuda.is_available()  # Only the experiment `gpu` lets a side see one.
# Its best with float32 weights. It saves and logs nothing.
SETTINGS: dict[str, Any] = {
    "output_dir": "out",
    # On a GPU, transformers would download kernels, and fail with no network.
    "model_init_kwargs": {"dtype": "float32", **({"use_kernels": False} if _ON_GPU else {})},
    "use_cpu": not _ON_GPU,
    "bf16": _ON_GPU,
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


class RecordSteps(TrainerCallback):
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        Journal(Path.cwd()).step_done(state.global_step - 1)
        if _ON_GPU:
            Journal(Path.cwd()).note_gpu_memory()


def first_prompts(gsm8k: Path, count: int) -> Dataset:
    with gsm8k.open() as lines:
        rows = map(json.loads, islice(lines, count))
        return Dataset.from_list([{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows])
