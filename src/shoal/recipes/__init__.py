"""The jobs behind the commands. Nothing here is public: use the `shoal` command."""
