"""A model's weights: loading them, adding LoRA's adapters, and exporting the result."""

from shoal._lm._model.architecture import empty_model, named_parameters, plain_head, plain_name, text_decoder, unwrap
from shoal._lm._model.export import explain_write_errors, export_adapter, export_model
from shoal._lm._model.loading import Precision, adapt_model, load_model, no_progress_bars, read_model, without_dropout
from shoal._lm._model.sizes import ModelSize, measure_model
from shoal._lm._model.stored_form import StoredForm, layer_of
from shoal._lm._model.unseen_tokens import unlearnable_tokens
