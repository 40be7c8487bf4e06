"""`keel transcribe`: a client that sends files and directories to a server."""
