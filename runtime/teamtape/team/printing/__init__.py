"""Runs in the terminal. Whatever a model or a user wrote passes through `teamtape.terminal`, and is never markup."""
