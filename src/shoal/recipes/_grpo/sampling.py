"""The sampling stage: in a process of its own, or in a trainer's worker between its steps."""

import contextlib
import math
from collections.abc import Callable

import torch
from torch import nn

from shoal._lm import TargetLoss, adapt_model, pack, read_model
from shoal.queue import connect
from shoal.recipes._grpo.board import Batch, Board, Lease, Tags, most_urgent
from shoal.recipes._grpo.groups import Completion, Request, Samples
from shoal.recipes._grpo.job import GRPOJob, Shared
from shoal.recipes._grpo.rows import example, pieces
from shoal.recipes._grpo.sampler import ModelSampler, Sampler
from shoal.recipes._grpo.weights import WeightStore
from shoal.recipes._run import check_device
from shoal.train import deterministic_kernels, fetched, fixed_threads, get_device, headcount, report

_WAIT_S = 10.0


def serve(job: GRPOJob, shared: Shared) -> None:
    """A sampler's process. The trainer publishes weights before it asks for anything that needs them."""
    check_device(job)
    with connect(shared.queue) as client, contextlib.ExitStack() as stack:
        if job.config.deterministic:
            stack.enter_context(fixed_threads(1))
            stack.enter_context(deterministic_kernels(get_device()))
        stage, weights = SamplingStage(job, shared, Board(client), load_copy(job)), WeightStore(client)
        while True:
            if lease := stage.take(headcount, _WAIT_S):
                stage.work(lease, weights.update(stage.sampler.load), lambda: None)
                report({})


def load_copy(job: GRPOJob, *, adapted: bool = True) -> nn.Module:
    """The model as the run began, in the precision that it is computed in."""
    config, model = job.config, read_model(str(fetched(job.model_folder)), getattr(torch, job.dtype), job.scope)
    copy: nn.Module = adapt_model(model, config.lora * adapted, config.lora_alpha, False, config.seed, job.scope)
    return copy.to(get_device()).eval()


class SamplingStage:
    def __init__(self, job: GRPOJob, shared: Shared, board: Board, model: nn.Module) -> None:
        self._config, self._board, self._budget = job.config, board, job.config.micro_batch_tokens or 0
        self.sampler: Sampler = ModelSampler(model, job.dtype, shared.stop_ids, job.config.sampler_rows, self._budget)
        self.reference: nn.Module | None = None
        """With LoRA, it is the model itself, without its adapters."""
        if job.config.kl:
            self.reference = model if job.config.lora else load_copy(job, adapted=False)
            self._scorer = TargetLoss(self.reference, job.dtype, temperature=job.config.temperature)

    def take(self, peers: Callable[[], int], timeout: float, within: Batch | None = None) -> Lease | None:
        """An even share of a batch; or for the same bits with any number of `peers`, a fixed part of it."""
        config = self._config

        def count(tags: Tags) -> int:
            if config.deterministic:
                return max(config.sampler_rows // (1 if _is_held_out(tags) else config.group_size), 1)
            return math.ceil(int(tags["size"]) / peers())

        choose = most_urgent(count, aligned=config.deterministic, within=within)
        return self._board.lease("sample", "request", choose, timeout)

    def work(self, lease: Lease, version: int, check: Callable[[], None]) -> None:
        with self._board.working(lease):
            requests: list[Request] = lease.read("request")
            rows = [row for row in range(len(requests)) if self._config.deterministic or not lease.has(row, "samples")]

            def deliver(place: int, completions: list[Completion]) -> None:
                if not _is_held_out(lease.tags[row := rows[place]]):
                    self._add_reference(requests[row].prompt, completions)
                lease.write(row, "samples", Samples(version, completions))

            if rows:
                self.sampler.sample([requests[row] for row in rows], deliver, check)

    @torch.no_grad()
    def _add_reference(self, prompt: list[int], completions: list[Completion]) -> None:
        if (model := self.reference) is None:
            return
        with getattr(model, "disable_adapter", contextlib.nullcontext)():
            for piece in pieces(len(prompt), [len(one.tokens) for one in completions], self._budget):
                batch = pack([example(prompt, completions[index].tokens) for index in piece]).to(get_device())
                scores = self._scorer.score(model, batch, summed=False).split(batch.counts)
                for index, logprobs in zip(piece, scores, strict=True):
                    completions[index].reference = logprobs.tolist()


def _is_held_out(tags: Tags) -> bool:
    return str(tags["batch"]).startswith("eval")
