"""Starts processes in milliseconds, by forking them from a server that has already imported torch."""

from shoal.cluster._fork_server.handle import close_idle_fork_servers, fork_server_for, import_path
