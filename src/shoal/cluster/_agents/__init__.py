"""Starting processes on any node, through an agent that runs there. Nothing here imports Ray."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.cluster._agents.agent import serve
    from shoal.cluster._agents.handle import AgentHandle
    from shoal.cluster._agents.messages import Boot, Quit, ToDriver
else:
    __getattr__ = lazy_exports(__name__)
