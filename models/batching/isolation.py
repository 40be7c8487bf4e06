"""Confines a host-side exception to the request that caused it."""

import logging
from collections.abc import Callable

from cuda_cache.recovery import raise_if_device_failed

log = logging.getLogger(__name__)


def fail_request(fail: Callable[[Exception], None], error: Exception) -> None:
    """Log an unexpected `error` and pass it to `fail`, which ends one request.

    If the device itself has failed, raise its error instead. Only that ends an engine.
    """
    raise_if_device_failed()
    log.error("A request failed with an unexpected exception", exc_info=error)
    fail(error)
