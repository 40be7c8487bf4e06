"""The `keel` command and its subcommands."""
