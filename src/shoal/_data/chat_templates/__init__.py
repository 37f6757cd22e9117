"""From a conversation to the text that a model sees, by way of the model's own chat template."""

from shoal._data.chat_templates.renderer import ChatRenderer
from shoal._data.chat_templates.replies import trial_reply
from shoal._data.chat_templates.template import CannotRenderError, ChatTemplate, any_of
