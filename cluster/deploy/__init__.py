"""Starts the ranks, watches them, and replaces them when one fails."""
