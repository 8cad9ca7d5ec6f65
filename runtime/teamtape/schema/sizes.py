"""Stated limits on size, far above real use. Past one, the refusal is quick and names it."""

MAX_INPUT_CHARS = 4_000_000
MAX_IMAGE_BYTES = 20_000_000
MAX_RESULT_CHARS = 4_000_000
MAX_REPLY_CHARS = 4_000_000
MAX_ID_CHARS = 256
MAX_NESTING = 16
"""Teams within teams."""
MAX_DEPTH = 64
"""Lists and dicts within each other. pydantic refuses to write or read JSON that is nested much deeper."""
