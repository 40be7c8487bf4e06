"""The error that ends a server."""


class ServerError(Exception):
    """The server cannot start, or its processes keep crashing."""
