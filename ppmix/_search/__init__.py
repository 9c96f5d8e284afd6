"""The loop, starts, moves and the search over K."""
