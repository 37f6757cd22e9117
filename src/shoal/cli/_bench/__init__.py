"""`shoal bench`. Each benchmark's module is imported only when it runs."""

from shoal.cli._bench.queue_sizes import SIZES
