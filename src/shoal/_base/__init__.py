"""What every layer needs: checks of settings, paths, and safe ways to write files."""
