"""The HTTP server. docs/server.md describes what it answers."""
