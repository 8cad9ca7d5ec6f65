"""The tape in a database. One implementation in SQL serves every database; each adds only a connection."""
