"""The user's rewards, environment and tools as code: naming them, telling whether they have changed, and loading them.

The driver only reads this code. It runs in processes of its own, which can be killed.
"""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.rollouts._user_code.fingerprint import UserCode, read_code
    from shoal.rollouts._user_code.loading import describe_error, load_code, pin_sources, raised_at
    from shoal.rollouts._user_code.pickled import SEE_EVERY_VARIABLE, name_of, pickle_code, unwrap
    from shoal.rollouts._user_code.spec import ENV, OBJECT, TOOL, CodeSpec, folders_of, parse_code, refuse_object_text
    from shoal.rollouts._user_code.state_copies import copy_from_state, pickle_state
else:
    __getattr__ = lazy_exports(__name__)
