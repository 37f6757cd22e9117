"""From a data file to token ids and targets.

Each stage streams into the next:

    readers    file -> records (columns and a line number)
    rows       record -> conversation or text, by way of `shapes`, `columns` and `messages`
    chat       conversation -> sequences of prompts and replies, by way of `template`, `replies` and `tracing`
    encode     sequences -> token ids and targets, by way of `segments`
    store      token ids and targets -> memory-mapped files

`prompts` takes the same way for rows that need only a prompt.

Importing this package loads neither torch nor transformers.
"""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal._data.options import DataOptions
    from shoal._data.parsing import ANSWER_COLUMNS
    from shoal._data.prompt_rows import PromptRow, Prompts, inspect_prompts, prepare_prompts
    from shoal._data.readers import column_key
    from shoal._data.summary import count_rows
    from shoal._data.token_cache import StoredRows, TokenizedRows, stored_entries
    from shoal._data.tokenizer import load_tokenizer
    from shoal._data.training_rows import RowView, inspect, prepare
else:
    __getattr__ = lazy_exports(__name__)
