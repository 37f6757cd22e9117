"""What runs in the driver: the trainer that users construct, and the controller's event loop."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.train._driver.rescale_request import rescale
    from shoal.train._driver.trackers import TensorBoardCallback, WandbCallback
    from shoal.train._driver.trainer import DataParallelTrainer, TorchTrainer, run_work
    from shoal.train._driver.work import PRELOAD, StageWork, Work, make_work
else:
    __getattr__ = lazy_exports(__name__)
