"""The engine: the process that owns a device, schedules work and runs the models."""
