"""The model in training, as the loss and the samplers see it: whole on each worker, or in an engine's shards."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from shoal._lm import PackedRows, TargetLoss, without_dropout
from shoal.recipes._grpo.job import GRPOJob
from shoal.recipes._grpo.loss import PolicyLoss
from shoal.recipes._grpo.rows import Row, as_columns, as_pack
from shoal.recipes._run import Sharded, Whole
from shoal.train import BatchSource, ElasticLoop


class WholePolicy(Whole):
    def __init__(self, job: GRPOJob) -> None:
        super().__init__(job)
        without_dropout(self.model)
        self._scorer = TargetLoss(self.model, job.dtype, temperature=job.config.temperature)

    def steps(self, source: BatchSource, loss: PolicyLoss) -> ElasticLoop:
        def loss_fn(model: nn.Module, batch: tuple[PackedRows, list[Row]]) -> tuple[Tensor, float]:
            return loss(self._scorer.score(model, batch[0], summed=False), batch[1])

        collate = functools.partial(as_pack, whole=self._scorer.balancing is not None)
        return self.loop(source, self._scorer.balanced(loss_fn), collate_fn=collate)


class ShardedPolicy(Sharded):
    def __init__(self, job: GRPOJob) -> None:
        # The loop cuts micro-batches. The engine's own count knows nothing of shared prompts.
        super().__init__(job, temperature=job.config.temperature, dropout=False, micro_batch_tokens=sys.maxsize)

    def steps(self, source: BatchSource, loss: PolicyLoss) -> ElasticLoop:
        def loss_fn(logprobs: list[Tensor], columns: dict[str, list[Any]]) -> tuple[Tensor, float]:
            rows: list[Row] = columns["row"]
            return loss(torch.cat([one[len(row.prompt) - 1 :] for one, row in zip(logprobs, rows, strict=True)]), rows)

        return self.loop(source, loss_fn, collate_fn=as_columns)


Policy = WholePolicy | ShardedPolicy
