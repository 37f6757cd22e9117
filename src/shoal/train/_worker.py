"""A worker process: it calls the training function as often as the controller says."""

import gc
import sys
import traceback

import msgspec

from shoal.engine import _link
from shoal.train import _context
from shoal.train import _messages as m
from shoal.train._call import Call
from shoal.train._courier.copies import remove_unheld
from shoal.train._function import reseed, unpickled
from shoal.train._raised import describe_error
from shoal.train._session import Interrupted, Session


def main(payload: bytes) -> None:
    session = Session(msgspec.msgpack.decode(payload, type=m.Boot))
    reseed()
    job = call = None
    while message := session.next_call():
        if isinstance(message, m.Job):
            job = message
            continue
        if isinstance(message, m.Save):
            if call is not None and call.member is not None:
                call.member.save_after_error(message.pieces)
            continue
        assert job is not None
        if call is not None:
            call.member = None
            gc.collect()  # the last call's model, and any DDP wrapper that holds on to its group
            call.leave_group()  # not sooner: slower ranks may still have been using it
            call.courier.close()
        call = _context.current = _link.trainer = Call(session, job, message)
        error = _run(call)
        ended = m.Ended(error) if call.member is None else call.member.conclude(error)
        if ended.holds is None:
            call.member = None
        session.send(ended)
    if call is not None:
        call.leave_group()
        call.courier.close()
        if call.job.depot is not None:
            remove_unheld()


def _run(call: Call) -> m.Raised | None:
    try:
        if call.session.interrupted:
            return None
        function, arguments = unpickled(call.job.function)  # anew, so that no call sees another's changes
        if call.job.process_group:
            call.group()
        function(*arguments)
    except Interrupted:
        pass
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            return None
        if call.session.interrupted:
            print(f"Interrupted: {type(error).__name__}: {error}", file=sys.stderr)
        else:
            traceback.print_exc()
        return describe_error(error)
    return None
