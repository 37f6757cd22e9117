"""Starts processes on any node, through an agent that runs there. A scheduler only has to launch the agents."""

from shoal.cluster._agents.agent import Agent, AgentSettings, run_agent
from shoal.cluster._agents.handle import AgentHandle
from shoal.cluster._agents.runtime import AgentRuntime, checked_network
