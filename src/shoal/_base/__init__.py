"""What several layers need: checks of settings, safe ways to write files, exported models, the Hub, and signals."""

from typing import TYPE_CHECKING

from shoal._base.lazy import lazy_exports

if TYPE_CHECKING:
    from shoal._base.atomic_writes import (
        finish_interrupted_move,
        finish_interrupted_moves,
        flush_to_disk,
        last_whole,
        link_or_copy,
        move_into_place,
        replacing,
        write_atomically,
        write_json,
    )
    from shoal._base.checks import check_choice, check_count, check_kind, check_positive, check_range
    from shoal._base.checksums import FileSum, sum_file
    from shoal._base.device_copies import HostCopy, copy_to_device, read_numbers
    from shoal._base.earlier_exports import (
        EXPORTS_FOLDER,
        finish_replacing,
        is_runs_export,
        keep_aside,
        kept_exports,
        lasting_name,
        replace_model,
    )
    from shoal._base.eval_mode import evaluation_mode
    from shoal._base.export_record import (
        EXPORT_RECORD,
        ExportRecord,
        is_as_written,
        is_loaded,
        parse_record,
        read_record,
        write_record,
    )
    from shoal._base.extras import install_line, require
    from shoal._base.fault_points import fault_point
    from shoal._base.gpu_dtypes import has_bfloat16
    from shoal._base.hub import HubCommit, cached_side_files, cause_of
    from shoal._base.json_lines import JsonLines
    from shoal._base.lightning_bases import lightning_packages, submodule, with_lightning_base
    from shoal._base.locks import is_locked, release_lock, try_lock
    from shoal._base.memory_saver import MEMORY_SAVER_MISSING, get_tms_env_vars, worker_variables
    from shoal._base.model_side_files import copy_side_files, side_files
    from shoal._base.msgpack_values import decode_value, encode_value
    from shoal._base.overwrite_rule import OutputKind, first_bytes
    from shoal._base.paths import absolute, cache_folder, expand, files_in, model_folder
    from shoal._base.permissions import restrict_copies
    from shoal._base.printing import (
        Screen,
        counted,
        duration,
        join_first,
        listed,
        never_fail_to_print,
        reader_has_gone,
        visible,
        with_stack,
    )
    from shoal._base.process_context import this_process
    from shoal._base.process_limits import allow_many_open, available_memory, total_memory
    from shoal._base.process_tree import follow_parent, kill_tree
    from shoal._base.reasoning_tags import REASONING_TAGS, THINK, ReasoningTags
    from shoal._base.silence_clock import SilenceClock
    from shoal._base.stopping import StopSwitch, catch_sigterm, deferred_signals
    from shoal._base.stored_json import MAX_DEPTH, check_format, decode_json, decode_versioned, is_too_deep
    from shoal._base.unsupported import refuses, refusing_names, stand_in_for
else:
    __getattr__ = lazy_exports(__name__)
