"""Errors to exit codes: which of them a restart would only repeat."""

from tpuctl.spec.errors import InputError, TpuctlError
from tpuctl.spec.exit_codes import FatalExit
from tpuctl.store.records import Failure

_OUT_OF_MEMORY = (
    "CompileTimeHbmOom",
    "memory space hbm",
    "Failed to allocate request for",
    "RESOURCE_EXHAUSTED: Out of memory",
    "RESOURCE_EXHAUSTED: Error allocating device buffer",
    "Out of memory allocating",
)


class NotFiniteError(TpuctlError):
    def __init__(self, step: int, what: str) -> None:
        fix = "Lower the learning rate or lengthen the warm-up, and start from the last checkpoint."
        super().__init__(f"Step {step} is not finite: {what}.", fix)


class WrongDevicesError(TpuctlError):
    """The machine does not have what the recipe's slice names."""


def failure_of(error: BaseException, host: int) -> Failure:
    text = f"{type(error).__name__}: {error}".strip()
    code, message, fix = 1, text.splitlines()[0][:500], f"The traceback is in the log of host {host}."
    if isinstance(error, TpuctlError):
        message, fix = error.message, error.fix
        if isinstance(error, NotFiniteError):
            code = FatalExit.NOT_FINITE
        elif isinstance(error, WrongDevicesError):
            code = FatalExit.WRONG_DEVICES
        elif error.exit_status == InputError.exit_status:
            code = FatalExit.BAD_INPUT
    elif isinstance(error, MemoryError) or any(fragment in text for fragment in _OUT_OF_MEMORY):
        code, message = FatalExit.OUT_OF_MEMORY, f"Out of memory. {message}"
        fix = "Raise `train.accumulate`, lower the batch size or sequence length, or use a larger slice."
    return Failure(host=host, exit_code=code, message=message, fix=fix, fatal=code in FatalExit)
