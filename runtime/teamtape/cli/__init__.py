"""The `teamtape` command.

Each command imports what it needs when it is called, so that those which only read never load the engine or Ray.
"""
