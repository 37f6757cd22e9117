"""Hugging Face causal language models: finding, loading, scoring, decoding and exporting them."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal._lm._forward import Head, LogitTransform, RowLayout, VocabularySlice
    from shoal._lm._model import (
        ModelSize,
        Precision,
        StoredForm,
        adapt_model,
        empty_model,
        explain_write_errors,
        export_adapter,
        export_model,
        layer_of,
        load_model,
        measure_model,
        named_parameters,
        no_progress_bars,
        plain_name,
        read_model,
        text_decoder,
        unlearnable_tokens,
        unwrap,
        without_dropout,
    )
    from shoal._lm.cpu_linear import streaming_weights
    from shoal._lm.cpu_matmul import speed_up_matmul
    from shoal._lm.decoding import Decoder, Decoders
    from shoal._lm.loss import TargetLoss
    from shoal._lm.packing import PackedRows, pack
    from shoal._lm.preload import preload_modules
    from shoal._lm.scrub_local_paths import remove_local_paths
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
    from shoal._lm.weights_fingerprint import fingerprint, sampled_fingerprint
else:
    __getattr__ = lazy_exports(__name__)
