"""The user's own code: tools, hooks and resources, and how they are called and told apart."""
