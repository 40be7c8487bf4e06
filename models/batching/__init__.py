"""Queues of work for the engine's scheduler. They hold no scheduling policy."""
