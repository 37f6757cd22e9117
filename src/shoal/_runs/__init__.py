"""What a run stores: its directory, checkpoints, metrics and events, on a disk or at a URL.

Each of these builds on those before it: `buckets`, `checkpoint`, `run_directory`, `checkpoint_store`, `object_storage`.
"""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal._runs.buckets import open_bucket, url_of
    from shoal._runs.checkpoint import Checkpoint, CheckpointConfig
    from shoal._runs.checkpoint_manifest import MANIFEST
    from shoal._runs.checkpoint_staging import StagedFiles, StagingFolder, SummingWriter
    from shoal._runs.checkpoint_store import CheckpointStore, PublishedCheckpoint, find_checkpoints
    from shoal._runs.config_facts import facts_of_config, is_installed
    from shoal._runs.driver_lock import HOLDER, LOCK, Heartbeat, silent_since, take_lock
    from shoal._runs.events import Callback, EventLog, RunContext, overrides
    from shoal._runs.file_transfer import FileClient, FileServer, FileServerAddress, Inputs, remove_unheld
    from shoal._runs.joining import Place, drive_or_join
    from shoal._runs.metrics import ITERATION, flattened, last_value, never_reported, value_of
    from shoal._runs.remote_run import directory_at, open_for_reading
    from shoal._runs.result import Result, result_of
    from shoal._runs.retrying import WriteRetrier
    from shoal._runs.run_directory import (
        ErrorStatus,
        RunDirectory,
        RunState,
        StageStatus,
        Status,
        WorkerStatus,
        check_folder_name,
        is_occupied,
        new_name,
    )
    from shoal._runs.same_run import (
        LIBRARY_KINDS,
        Fact,
        Facts,
        Identity,
        check_same_kind,
        checked_keys,
        differences,
        is_within,
        kind_fact,
        read_identity,
        refuse_changes,
        write_identity,
    )
else:
    __getattr__ = lazy_exports(__name__)
