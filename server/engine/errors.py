"""What a front end is told about a request that failed in the engine."""

from cuda_cache.recovery import OutOfDeviceMemoryError
from server.ipc import messages


def make_channel_error(channel_id: int, error: Exception) -> messages.ChannelError:
    """An unexpected exception's text stays in the log: it may describe the server's internals."""
    if isinstance(error, OutOfDeviceMemoryError):
        return messages.ChannelError(channel_id, "The device is out of memory.", is_retryable=True)
    return messages.ChannelError(channel_id)
