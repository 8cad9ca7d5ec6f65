"""The actors on Ray: start-up, placement, pickling and the Unix socket. Nothing else imports Ray."""
