"""Communication between front ends and engines."""
