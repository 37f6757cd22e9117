"""The elastic trainer: run one function on workers that come and go."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports, refusing_names
from shoal._runs import Callback, Checkpoint, CheckpointConfig, Result, RunContext
from shoal.errors import TrainingFailedError
from shoal.train._config import DataConfig, FailureConfig, RunConfig, ScalingConfig, TorchConfig
from shoal.train._driver import DataParallelTrainer, TensorBoardCallback, TorchTrainer, WandbCallback
from shoal.train._loop import BatchSource, Turn
from shoal.train._worker import TrainContext, get_checkpoint, get_context, get_dataset_shard, report

UserCallback = Callback  # Ray Train's name for it
_UNSUPPORTED = {
    "WorkerGroupError ControllerError NCCLHangError PreemptionError": "Catch TrainingFailedError.",
    "CheckpointUploadMode CheckpointConsistencyMode": "report() copies a checkpoint's files before it returns.",
    "get_all_reported_checkpoints ReportedCheckpoint ReportedCheckpointStatus": "Use Result.from_path on the run.",
    "ValidationConfig ValidationFn ValidationTaskConfig": "Evaluate in the function, and report those metrics.",
    "get_preemption_info PreemptionInfo": "A worker that has notice leaves at the next checkpoint, so report some.",
    "BackendConfig": "Use TorchTrainer, with a TorchConfig.",
    "DatasetCheckpointConfig": "Save a checkpoint at the end of an epoch, or use ElasticLoop.",
    "LoggingConfig": 'Set the level of the "shoal" logger.',
    "SyncConfig": "A storage_path that is a URL is kept up to date as the run goes.",
    "TRAIN_DATASET_KEY": 'Write "train".',
    "annotate": "Use report().",
    "xgboost lightgbm tensorflow horovod": "Shoal trains PyTorch models. DataParallelTrainer runs any function.",
}

if TYPE_CHECKING:
    from shoal.train._driver import PRELOAD, StageWork, Work, make_work, rescale, run_work
    from shoal.train._loop import (
        ElasticLoop,
        LoopHook,
        SampleOrder,
        Step,
        StepBoundary,
        deterministic_kernels,
        fixed_threads,
        read_model_state,
    )
    from shoal.train._messages import Amend, Samples, Warn
    from shoal.train._rules import FAILURES
    from shoal.train._worker import (
        enable_reproducibility,
        fetch_input_folder,
        get_device,
        get_devices,
        prepare_data_loader,
        prepare_model,
        send_to_controller,
        stage_size,
        write_folder_to_driver,
    )
else:
    __getattr__ = refusing_names(__name__, _UNSUPPORTED, lazy_exports(__name__))

__all__ = [
    "BatchSource",
    "Callback",
    "Checkpoint",
    "CheckpointConfig",
    "DataConfig",
    "DataParallelTrainer",
    "ElasticLoop",
    "FailureConfig",
    "Result",
    "RunConfig",
    "RunContext",
    "ScalingConfig",
    "Step",
    "TensorBoardCallback",
    "TorchConfig",
    "TorchTrainer",
    "TrainContext",
    "TrainingFailedError",
    "Turn",
    "WandbCallback",
    "enable_reproducibility",
    "get_checkpoint",
    "get_context",
    "get_dataset_shard",
    "get_device",
    "get_devices",
    "prepare_data_loader",
    "prepare_model",
    "report",
]
