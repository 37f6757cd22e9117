"""The programs that are timed. Each runs as a process of its own, in a scratch directory."""
