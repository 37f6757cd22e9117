"""Rounds of put and get under TransferQueue."""

import sys
from pathlib import Path

from benchmarks.isolation import require_isolation
from benchmarks.queue import SHARDS
from benchmarks.sides.queue_rounds import save, speeds
from shoal.cli._bench.queue_rounds import make_payload
from shoal.cli._bench.queue_sizes import SIZES


def main() -> None:
    require_isolation()

    import ray
    import transfer_queue
    from omegaconf import OmegaConf

    # The controller and each storage unit reserve a logical CPU.
    ray.init(address="local", num_cpus=SHARDS + 2, include_dashboard=False, _temp_dir=str(Path.cwd() / "ray"))
    transfer_queue.init(OmegaConf.create({"backend": {"SimpleStorage": {"num_data_storage_units": SHARDS}}}))
    figures = {}
    for name in sys.argv[1:]:
        figures |= speeds(transfer_queue.get_client(), name, make_payload(SIZES[name]))
    save(figures)
    transfer_queue.close()


if __name__ == "__main__":
    main()
