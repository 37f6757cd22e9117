"""GRPO, as each of the trainer's workers runs it.

It departs from DeepSeekMath's in three ways. The loss is a mean over the step's tokens and the clip has two bounds, as
in DAPO. The ratio is taken to the weights at which training on a batch began, and a second, capped ratio corrects for
the sampler's, as in decoupled PPO. The KL penalty is off unless it is asked for.
"""

import time

from shoal.queue import connect
from shoal.recipes._grpo.job import GRPOJob, Shared
from shoal.recipes._grpo.journal import Journal
from shoal.recipes._grpo.loss import PolicyLoss, Seen, advantages_of, rewards_of
from shoal.recipes._grpo.policy import ShardedPolicy, WholePolicy
from shoal.recipes._grpo.rollouts import Rollouts
from shoal.recipes._grpo.rows import Pieces, to_train
from shoal.train import BatchSource, Turn


def train(job: GRPOJob, shared: Shared) -> None:
    config, weights = job.config, [spec.weight for spec in job.config.rewards]
    policy = WholePolicy(job) if config.engine is None else ShardedPolicy(job)
    loss = PolicyLoss(config)

    class Source(BatchSource):
        def batch(self, turn: Turn) -> Pieces:
            """Sample a group for each prompt, score it, and compare each completion with its siblings."""
            started, loss.seen = time.perf_counter(), {}
            groups = rollouts.collect(turn)
            rewards = [rewards_of(group.scores, weights) for group in groups]
            advantages = [advantages_of(group, scaled=config.scale_rewards) for group in rewards]
            staleness = [rollouts.staleness(turn, group) for group in groups]
            journal.sampled(turn, groups, rewards, advantages, staleness, time.perf_counter() - started)
            return to_train(groups, advantages, config.micro_batch_tokens or 0, penalised=bool(config.kl))

        def computed(self, turn: Turn) -> None:
            """The trainer's log-probabilities at a batch's first step anchor the clip in its later ones."""
            seen = {
                key: row for part in turn.gather(loss.seen, dict[tuple[int, int], Seen]) for key, row in part.items()
            }
            journal.computed(seen[key] for key in sorted(seen))
            if config.iterations > 1:
                rollouts.keep_proximal({key: row.logprobs for key, row in seen.items()})

        def evaluate(self, turn: Turn) -> None:
            if groups := rollouts.collect_held_out(turn):
                journal.evaluated(turn, groups)

    with connect(shared.queue) as queue:
        rollouts = Rollouts(job, shared, queue, policy)
        journal = Journal(job, rollouts.order.steps_per_epoch)
        policy.held_out_metrics = lambda step, _: journal.take_evaluation(step - 1)
        for step in policy.steps(Source(), loss):  # each is one update, which all the workers have committed
            policy.report(journal.metrics(step))
            rollouts.acknowledge(step.index)
    policy.export(shared.stop_ids)
