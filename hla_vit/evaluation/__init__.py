"""Scores of a network on a pack."""
