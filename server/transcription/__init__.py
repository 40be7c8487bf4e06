"""Live sessions, file jobs and their errors, independent of any wire protocol."""
