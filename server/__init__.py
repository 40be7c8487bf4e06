"""The server: command line, front-end processes, engine processes and their supervisor."""
