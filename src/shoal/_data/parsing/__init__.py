"""From a raw row to a conversation, a plain text, a preference pair or a prompt, whichever layout the row has."""

from shoal._data.parsing.conversation import Conversation, ToolCall, Turn, call_id, paragraphs, split_reasoning
from shoal._data.parsing.environment_columns import for_dialogue
from shoal._data.parsing.pairs import pair_schemas, parse_pair
from shoal._data.parsing.row_formats import NO_PROMPT, NoRowsError, RowSchema, open_rows, prompt_schemas, row_schemas
from shoal._data.parsing.rows import ANSWER_COLUMNS, parse_prompt, parse_row
from shoal._data.parsing.text_markers import ANY_MARKER, BREAK, MASK_END, MASK_START, tracer, tracers_in, unmarked
