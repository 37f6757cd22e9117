"""Runs the user's environment and tools. Each episode that is under way has a process to itself.

So a tool may block, crash, change its directory or use signals, and no other episode notices.
"""

from shoal.rollouts._environments.messages import Call, Failed, ProcessLost, ToolResult, error_text
from shoal.rollouts._environments.pool import EnvironmentPool
