"""Parameters, gradients and where they live. Nothing here is public."""
