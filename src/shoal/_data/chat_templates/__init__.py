"""From a conversation to the text that a model sees, by way of the model's own chat template."""

from shoal._data.chat_templates.renderer import ChatRenderer
