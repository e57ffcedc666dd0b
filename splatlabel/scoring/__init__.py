"""Scoring any depth or normal predictions against a store's labels or laser depth."""
