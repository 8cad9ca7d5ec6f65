"""The session actor's work: every write to the tape, checked inside its transaction."""
