"""What the session actor does inside a transaction."""
