"""The run loop, the session keeper and the mail between them. It is the same on Ray and inline."""
