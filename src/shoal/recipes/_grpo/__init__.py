from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.recipes._grpo.config import MAX_PROCESSES, GRPOConfig, GRPOSettings, PromptConfig
    from shoal.recipes._grpo.recipe import GRPO
    from shoal.recipes._grpo.setup import GRPOSetup, prompt_options
else:
    __getattr__ = lazy_exports(__name__)
