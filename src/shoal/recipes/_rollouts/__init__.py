"""What the recipes that train on their own samples share: settings, the driver's part, and the clipped loss."""

from shoal.recipes._rollouts.config import MAX_PROCESSES, PromptConfig, RolloutConfig, SamplingSettings
from shoal.recipes._rollouts.loss import clipped_losses, per_token, proximal_logprobs, record_sums
from shoal.recipes._rollouts.setup import RolloutSetup, load_frozen, prompt_options, stop_ids
