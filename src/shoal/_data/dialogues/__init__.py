"""Episodes of several turns: what the model's replies say, and the tokens that go between them.

chat_format    a stored row -> a dialogue, which holds the state of one episode
continuation   the environment's turns -> the text that follows a reply
reply_reader   sampled tokens -> reasoning, content and tool calls
call_parser    the text of tool calls -> their names and arguments
call_values    the text of one argument -> its value
"""

from shoal._data.dialogues.chat_format import ChatFormat, Dialogue, check_tools
from shoal._data.dialogues.reply_reader import Reply
