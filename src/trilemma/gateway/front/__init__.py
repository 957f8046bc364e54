"""A worker: it reads requests, asks the dispatcher where each may go, and relays the replies."""
