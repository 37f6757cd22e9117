"""What every recipe does: settings, checks, the run directory, the model and its export."""
