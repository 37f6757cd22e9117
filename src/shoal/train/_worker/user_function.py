"""What a trainer does in a worker before and after each call of the user's function."""

import os
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from shoal._supervision import Pickler, unpickled
from shoal.train._config import TorchConfig
from shoal.train._messages import Warn
from shoal.train._worker.context import current_call, send_to_controller, write_folder_to_driver

if TYPE_CHECKING:
    from shoal.train._worker.function_call import FunctionCall

RETURN_VALUE = Path("returned/value.pickle")  # in the driver's staging area


@dataclass(frozen=True)
class StoredDataset:
    """One of a trainer's `datasets`, as the driver has stored it: an Arrow file for each block."""

    folder: Path
    blocks: dict[str, int]  # each file's number of rows
    split: bool
    shuffle_seed: int | None  # set if its pipeline shuffles, and so would give each epoch another order


def call_user_function(pickled: bytes, torch_config: TorchConfig | None, datasets: Mapping[str, StoredDataset]) -> None:
    """`pickled` is the function with its arguments. Only a `TorchTrainer` gives a `torch_config`."""
    call = current_call()
    assert call is not None
    call.torch_config, call.datasets = torch_config, datasets
    if (state := sys.modules.get("accelerate.state")) is not None:  # It would keep the ranks of the last call.
        for shared in (state.PartialState, state.AcceleratorState, state.GradientState):
            shared._reset_state()  # noqa: SLF001
    function, arguments = unpickled(pickled)
    if torch_config is not None:
        call.group()
        _set_launcher_variables(call)
    value = function(*arguments)
    if value is not None and call.placement.rank == 0:
        _send_return_value(value)


def _set_launcher_variables(call: "FunctionCall") -> None:
    """Libraries learn from these that they are one of several processes, as they do under torchrun or accelerate."""
    placement = call.placement
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    is_local = placement.local_world_size == placement.world_size or call.controller.generation is None
    os.environ["MASTER_ADDR"] = "127.0.0.1" if is_local else call.ask("address_of_rank_0").decode()
    os.environ["MASTER_PORT"] = call.agree("port", b"%d" % port).decode()
    # Otherwise accelerate trains apart on CPUs, and on GPUs gives DDP the device LOCAL_RANK, which a worker cannot see.
    os.environ.setdefault("ACCELERATE_USE_CPU" if call.device.type == "cpu" else "ACCELERATE_BYPASS_DEVICE_MAP", "true")


def _send_return_value(value: object) -> None:
    def write(folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        with (folder / RETURN_VALUE.name).open("wb") as file:
            try:
                Pickler(file).dump(value)
            except OSError:
                raise
            except Exception as error:  # Pickling runs the object's own code, which may raise anything.
                Path(file.name).unlink()
                send_to_controller(Warn("return_value_lost", f"The function's value cannot be pickled: {error}."))

    write_folder_to_driver(RETURN_VALUE.parent.name, write)
