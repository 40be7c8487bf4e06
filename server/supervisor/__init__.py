"""The parent process, which owns the listening sockets and keeps its child processes running."""
