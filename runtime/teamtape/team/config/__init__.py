"""Teams declared in YAML, JSON or TOML. docs/config.md describes the file."""
