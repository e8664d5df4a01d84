"""The exception for errors that the user can correct, and the messages for failures that are not bugs."""

import re

_COMMUNICATION_ERROR = re.compile(r"Gloo|NCCL|coordination_service|CoordinationService", re.IGNORECASE)


class UserError(Exception):
    """Invalid input or configuration. The command line prints its message, and a traceback only with --verbose."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether XLA could not allocate a device's memory. JAX raises either type, depending on the call."""
    return isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)


def format_user_error(error: BaseException) -> str | None:
    """Return the message for an expected `error`, or None for one that needs its traceback."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, UserError | OSError):
        return str(error)
    if is_out_of_memory(error):
        return f"out of memory. For training, raise train.shards or set parallel=1. ({str(error)[:200]})"
    if isinstance(error, RuntimeError | ValueError) and _COMMUNICATION_ERROR.search(str(error)):
        return f"lost contact with another host or device. The same command resumes from the saved state. ({error})"
    return None
