"""From a source of data to token ids and targets. Importing it loads neither torch nor transformers.

`sources` finds the files. `scanning` streams their rows through these stages, for `training_rows` or `prompt_rows`:

    readers            file -> raw rows, which have columns and a line number
    parsing            raw row -> conversation or plain text
    chat_templates     conversation -> prompts and replies, as text
    segment_tokenizer  text -> token ids and targets
    token_cache        token ids and targets -> the files that `stored_rows` maps, and `selection` mixes or splits

`dialogues` goes on from a stored prompt, through the turns of an episode.
"""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal._data.dialogues import ChatFormat, Dialogue, Reply
    from shoal._data.options import DataOptions
    from shoal._data.parsing import ANSWER_COLUMNS, ToolCall
    from shoal._data.prompt_rows import (
        DialogueKind,
        PromptRow,
        Prompts,
        chat_prompter,
        inspect_prompts,
        prepare_prompts,
    )
    from shoal._data.readers import column_key
    from shoal._data.selection import Selection
    from shoal._data.sources import Found, Source, find_files, parse_source, share_of, shown_source
    from shoal._data.stored_rows import Example, Pairs, StoredRows, TokenizedRows
    from shoal._data.token_cache import stored_entries
    from shoal._data.tokenizer import load_tokenizer, read_chat_template
    from shoal._data.training_rows import RowView, inspect, prepare
else:
    __getattr__ = lazy_exports(__name__)
