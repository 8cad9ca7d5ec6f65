"""Messages between actors, many to a call, over whatever transport reaches them."""
