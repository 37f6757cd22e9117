"""The names that Ray Train has in `ray.train.torch`. They are all in `shoal.train` too."""

from shoal._base import refusing_names
from shoal.train._config import TorchConfig
from shoal.train._driver import TorchTrainer
from shoal.train._worker import enable_reproducibility, get_device, get_devices, prepare_data_loader, prepare_model

__all__ = [
    "TorchConfig",
    "TorchTrainer",
    "enable_reproducibility",
    "get_device",
    "get_devices",
    "prepare_data_loader",
    "prepare_model",
]
__getattr__ = refusing_names(
    __name__,
    {
        "accelerate backward prepare_optimizer": "Use torch.autocast, and torch.amp.GradScaler.",
        "TorchCheckpoint": "Save with torch.save, and use Checkpoint.from_directory.",
    },
)
