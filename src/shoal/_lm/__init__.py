"""Causal language models: loading, packing, log-probabilities, decoding and export."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal._lm.architecture import empty_model, text_decoder
    from shoal._lm.attention_kernels import has_flash_kernel, sdpa_attention
    from shoal._lm.chunked_head import Head, LogitTransform, VocabularySlice
    from shoal._lm.cpu_linear import streaming_weights
    from shoal._lm.decoding import Decoder, Decoders
    from shoal._lm.expert_balancing import Balancing
    from shoal._lm.export import explain_write_errors, export_model
    from shoal._lm.loading import (
        Precision,
        adapt_model,
        load_model,
        named_parameters,
        no_progress_bars,
        read_model,
        unwrap,
        without_dropout,
    )
    from shoal._lm.local_paths import remove_local_paths
    from shoal._lm.loss import TargetLoss
    from shoal._lm.packed_attention import RowLayout, flash_attention
    from shoal._lm.packing import PackedRows, pack
    from shoal._lm.preload import preload_modules
    from shoal._lm.shortcut_probe import find_shortcuts
    from shoal._lm.source import (
        ModelSource,
        balancing_coefficient,
        context_of,
        describe_model,
        fetch_weights,
        files_to_load,
        latest_revision,
        read_config,
    )
    from shoal._lm.trained_weights import DEFAULT_SCOPE, FIRST_SCOPE, Scope
    from shoal._lm.untrained_tokens import unlearnable_tokens
    from shoal._lm.weights_fingerprint import fingerprint, sampled_fingerprint
else:
    __getattr__ = lazy_exports(__name__)
