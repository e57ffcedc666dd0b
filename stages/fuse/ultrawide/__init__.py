"""Reconstruct the surfaces that only the ultrawide camera saw, from its own frames."""
