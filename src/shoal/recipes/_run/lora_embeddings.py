"""Decides which tokens' embeddings a new LoRA run trains beside its adapters."""

import logging
from typing import Any

from shoal._data import TokenizedRows
from shoal._lm import Scope
from shoal.recipes._run.job import Job

_log = logging.getLogger("shoal")


def choose_scope(job: Job, tokenizer: Any) -> Scope:
    if not job.config.lora:
        return Scope()
    from shoal._lm import unlearnable_tokens  # which imports torch

    tokens = unlearnable_tokens(job.model_folder, sorted(_trained_tokens(job, tokenizer)))
    if tokens:
        names = ", ".join(map(repr, tokenizer.convert_ids_to_tokens(list(tokens[:5]))))
        more = f" and {len(tokens) - 5:,} more" if len(tokens) > 5 else ""
        _log.warning("The model cannot tell %s%s from other tokens, so LoRA trains the embeddings too.", names, more)
    return Scope(tokens=tokens)


def _trained_tokens(job: Job, tokenizer: Any) -> set[int]:
    rows = job.rows
    if job.config.swarm is not None:  # Peers may have different rows, and must train the same weights.
        return set(tokenizer.added_tokens_decoder)
    stop_ids = set(rows.summary.stop_ids)  # What GRPO will sample is not known, but it must be able to stop.
    return stop_ids | rows.target_ids() if isinstance(rows, TokenizedRows) else stop_ids
