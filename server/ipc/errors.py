"""Errors that a front end receives from its engines."""

from server.ipc import messages

INTERNAL_ERROR_MESSAGE = messages.ChannelError(channel_id=0).reason


class EngineError(Exception):
    """A request failed for a server-side reason. The message is safe to send to the client."""


class EngineUnavailableError(EngineError):
    """The engine is loading, restarting, out of memory or stopping. A retry may succeed."""


class InternalEngineError(EngineError):
    """An unexpected exception failed the request. Its traceback has been logged."""


class CapacityExceededError(EngineError):
    """Every engine is at its limit of concurrent streams or files."""


def make_engine_error(reply: messages.ChannelError) -> EngineError:
    """Return the exception that corresponds to `reply`."""
    error_type = EngineUnavailableError if reply.is_retryable else InternalEngineError
    return error_type(reply.reason)
