"""Pure logic: no I/O, no clock and no chance."""
