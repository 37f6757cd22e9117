"""The forward pass over packed rows: attention that keeps them apart, and logits that take little memory."""

from shoal._lm._forward.attention_kernels import sdpa_attention
from shoal._lm._forward.chunked_head import Head, LogitTransform, VocabularySlice
from shoal._lm._forward.compiling import compile_parts
from shoal._lm._forward.logits import all_logits, head_inputs, logits_under
from shoal._lm._forward.packed_attention import AttentionCall, RowLayout
from shoal._lm._forward.recompute import recompute_elementwise
from shoal._lm._forward.shortcut_probe import UNSUPPORTED, Shortcuts, evaluating, find_shortcuts
