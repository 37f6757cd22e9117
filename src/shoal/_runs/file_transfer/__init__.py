"""Copies files between the driver and workers that do not share its disk. Other workers use the files in place."""

from shoal._runs.file_transfer.client import FileClient, remove_unheld
from shoal._runs.file_transfer.protocol import FileServerAddress
from shoal._runs.file_transfer.server import FileServer, Inputs
