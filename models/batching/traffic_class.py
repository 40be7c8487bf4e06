"""The kinds of work that the queues keep apart."""

from enum import IntEnum


class TrafficClass(IntEnum):
    """In order of descending priority."""

    LIVE = 0
    SHORT_FILE = 1
    LONG_FILE = 2
