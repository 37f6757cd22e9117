"""`shoal bench`: `flags` names the benchmarks, and each one's module is imported only when it runs."""

from shoal.cli._bench.flags import add_benchmarks
