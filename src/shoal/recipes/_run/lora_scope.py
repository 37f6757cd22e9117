"""Decides what a new LoRA run trains: the layers and modules that it names, and the embeddings of some tokens."""

import logging
from typing import Any

import msgspec

from shoal._data import TokenizedRows
from shoal._lm import Scope
from shoal.recipes._run.config import TrainConfig, names_in
from shoal.recipes._run.job import Job

_log = logging.getLogger("shoal")


def named_scope(config: TrainConfig) -> Scope:
    targets, modules = (tuple(names_in(config, setting)) for setting in ("lora_target", "train_module"))
    return Scope(targets=targets, modules=modules)


def choose_scope(job: Job, tokenizer: Any, *, trains_head: bool) -> Scope:
    if not job.config.lora or trains_head:
        return named_scope(job.config)
    from shoal._lm import unlearnable_tokens  # which imports torch

    tokens = unlearnable_tokens(job.model_folder, sorted(_trained_tokens(job, tokenizer)))
    if tokens:
        names = ", ".join(map(repr, tokenizer.convert_ids_to_tokens(list(tokens[:5]))))
        more = f" and {len(tokens) - 5:,} more" if len(tokens) > 5 else ""
        _log.warning("The model cannot tell %s%s from other tokens, so LoRA trains the embeddings too.", names, more)
    return msgspec.structs.replace(named_scope(job.config), tokens=tokens)


def _trained_tokens(job: Job, tokenizer: Any) -> set[int]:
    rows = job.rows
    if job.config.swarm is not None:  # Peers may have different rows, and must train the same weights.
        return set(tokenizer.added_tokens_decoder)
    stop_ids = set(rows.summary.stop_ids)  # What GRPO will sample is not known, but it must be able to stop.
    return stop_ids | rows.target_ids() if isinstance(rows, TokenizedRows) else stop_ids
