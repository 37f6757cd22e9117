"""The jobs behind the commands. Nothing here is public: use the `shoal` command."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.recipes._grpo import MAX_PROCESSES, REWARD, SAMPLER, GRPOConfig, GRPODriver, PromptConfig, prompt_options
    from shoal.recipes._run import ALIASES, AnyJob, DataConfig, TrainConfig, data_options, load_config
    from shoal.recipes._settings import flag, nearest, parse_workers, settings_of
    from shoal.recipes._sft import SFTDriver
    from shoal.recipes._sweep import read_sweep, run_of, run_sweep
else:
    __getattr__ = lazy_exports(__name__)
