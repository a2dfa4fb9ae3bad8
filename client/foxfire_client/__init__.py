"""A client for a Foxfire server."""
