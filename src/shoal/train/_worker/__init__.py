"""What runs in a worker around the training function: its link to the controller, and its process group."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.train._worker.context import (
        TrainContext,
        current_call,
        current_trial,
        fetch_input_folder,
        get_checkpoint,
        get_context,
        get_dataset_shard,
        report,
        send_to_controller,
        stage_size,
        write_folder_to_driver,
    )
    from shoal.train._worker.controller_link import ControllerLink
    from shoal.train._worker.function_call import FunctionCall
    from shoal.train._worker.torch_helpers import (
        enable_reproducibility,
        get_device,
        get_devices,
        prepare_data_loader,
        prepare_model,
        to_device,
    )
    from shoal.train._worker.user_function import RETURN_VALUE, StoredDataset, call_user_function
else:
    __getattr__ = lazy_exports(__name__)
