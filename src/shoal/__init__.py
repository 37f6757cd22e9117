"""Train PyTorch models on machines that come and go.

The library is in the subpackages, above all `shoal.train`. Importing this one loads nothing heavy.
"""

__version__ = "0.1.0"
