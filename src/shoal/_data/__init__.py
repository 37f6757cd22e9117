"""From a data file to token ids and targets. Importing it loads neither torch nor transformers.

`training_rows` streams each row of a file through these stages, and `prompt_rows` does so for prompts alone:

    readers            file -> raw rows, which have columns and a line number
    parsing            raw row -> conversation or plain text
    chat_templates     conversation -> prompts and replies, as text
    segment_tokenizer  text -> token ids and targets
    token_cache        token ids and targets -> memory-mapped files

`dialogues` goes on from a stored prompt, through the turns of an episode.
"""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal._data.dialogues import ChatFormat, Dialogue, Reply
    from shoal._data.options import DataOptions
    from shoal._data.parsing import ANSWER_COLUMNS, ToolCall
    from shoal._data.prompt_rows import DialogueKind, PromptRow, Prompts, inspect_prompts, prepare_prompts
    from shoal._data.readers import column_key
    from shoal._data.token_cache import StoredRows, TokenizedRows, stored_entries
    from shoal._data.tokenizer import load_tokenizer
    from shoal._data.training_rows import RowView, inspect, prepare
else:
    __getattr__ = lazy_exports(__name__)
