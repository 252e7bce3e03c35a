"""Where a rank that waits is, in the user's terms."""

import os
import sys
import traceback
from types import FrameType

from shardwise._base.autograd import current_backward

_LIBRARIES = ("shardwise", "torch", "contextlib")
# These parts of the package call the rest as a user does.
_PROGRAMS = ("shardwise.demo.", "shardwise._check.", "shardwise.cli._doctor.")


def where(call_of_core: str) -> str:
    """Such as "step (train.py:12)". The core knows the unit, and the stack knows the rest."""
    call, line = "", ""
    for frame, number in traceback.walk_stack(sys._getframe(1)):
        package, code = _library_of(frame), frame.f_code
        if package is None:
            line = f" ({os.path.basename(code.co_filename)}:{number})"
            break
        if package == "shardwise" and code.co_name.isidentifier() and code.co_name[0] != "_":
            call = "a method of the optimizer" if code.co_name == "on_owners" else code.co_name
    if call_of_core.startswith("a read of") and call != "full_state_dict":
        return call_of_core + line
    if call_of_core.startswith(("the forward of", "the backward of")):
        return call_of_core + line
    return ("backward" if current_backward() is not None else call or call_of_core) + line


def where_outside(innermost: FrameType) -> str | None:
    """Such as "barrier (train.py:40)", or None for a thread that is inside shardwise."""
    call = ""
    for frame, number in traceback.walk_stack(innermost):
        package, code = _library_of(frame), frame.f_code
        if package is None:
            return f"{call or code.co_name} ({os.path.basename(code.co_filename)}:{number})"
        if package == "shardwise":
            return None
        # The outermost are decorators.
        call = call if code.co_name in ("wrapper", "decorate_context") else code.co_name
    return None


def _library_of(frame: FrameType) -> str | None:
    """Returns None for a frame of the user's program."""
    module: str = frame.f_globals.get("__name__", "")
    package = module.partition(".")[0]
    return package if package in _LIBRARIES and not f"{module}.".startswith(_PROGRAMS) else None
