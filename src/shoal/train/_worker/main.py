"""A worker process: it calls the training function as often as the controller says."""

import gc
import sys
import traceback

import msgspec

from shoal._base import this_process
from shoal._runs import remove_unheld
from shoal._supervision import Boot, Raised, describe_error, reseed, unpickled
from shoal.train import _messages as m
from shoal.train._worker.controller_link import ControllerLink, Interrupted
from shoal.train._worker.function_call import FunctionCall


def main(payload: bytes) -> None:
    controller = ControllerLink(msgspec.msgpack.decode(payload, type=Boot))
    reseed()
    call = None
    while message := controller.next_call():
        if isinstance(message, m.Save):
            if call is not None and call.loop_worker is not None:
                call.loop_worker.save_after_error(message.shards)
            continue
        if call is not None:
            call.loop_worker = None
            gc.collect()  # the last call's model, and any DDP wrapper that holds on to its group
            call.close()  # only now, since slower ranks may still have been using the group
        call = this_process.call = FunctionCall(controller, message)
        error = _run(call)
        ended = m.Ended(error) if call.loop_worker is None else call.loop_worker.conclude(error)
        if ended.holds is None:
            call.loop_worker = None
        controller.send(ended)
    if call is not None:
        call.close()
        if call.job.file_server is not None:
            remove_unheld()


def _run(call: FunctionCall) -> Raised | None:
    try:
        call.controller.check_interrupted()
        function, arguments = unpickled(call.job.function)  # anew, so that no call sees another's changes
        function(*arguments)
    except Interrupted:
        pass
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            return None
        if call.controller.interrupted:
            print(f"Interrupted: {type(error).__name__}: {error}", file=sys.stderr)
        else:
            traceback.print_exc()
        return describe_error(error)
    return None
