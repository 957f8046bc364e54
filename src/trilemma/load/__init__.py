"""The load generator: one conductor that deals out requests, and worker processes that time them."""
