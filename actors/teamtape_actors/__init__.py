"""teamtape on Ray: the actors, the calls between them, and where they are placed.

This is the only package that imports Ray, and none of it is public. Use `teamtape.connect`.
"""
