"""The workload's exit codes."""

import signal
from enum import IntEnum

TERMINATED = 128 + signal.SIGTERM


class FatalExit(IntEnum):
    """Errors that a restart would only repeat. Any other failure is retried."""

    BAD_INPUT = 65
    OUT_OF_MEMORY = 66
    NOT_FINITE = 67
    WRONG_DEVICES = 68
