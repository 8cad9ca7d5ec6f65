"""The `teamtape` command. Only the module of the command that is called is imported, so reading loads no engine."""
