"""Plumbing that the rest of the package shares: modules, shape checks, chunks and tracing."""
