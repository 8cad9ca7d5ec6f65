"""The one loop, and its model, member and tool steps. It is the same on Ray and inline."""
