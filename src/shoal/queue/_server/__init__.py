"""The queue's own processes: the controller, which keeps the table, and the shards, which hold the bytes.

Nothing here may import NumPy or torch, so that these processes start quickly and stay small.
"""

from shoal.queue._server.shard import open_spill_file
