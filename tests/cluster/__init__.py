"""A package, so that pytest stops the two nodes after these tests and not at the end of the session."""
