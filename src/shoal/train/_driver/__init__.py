"""What runs in the driver: the trainer that users construct, and the controller's event loop."""

from shoal.train._driver.rescale_request import rescale
from shoal.train._driver.trackers import TensorBoardCallback, WandbCallback
from shoal.train._driver.trainer import DataParallelTrainer, TorchTrainer, run_work
from shoal.train._driver.work import PRELOAD, StageWork, Work, make_work
