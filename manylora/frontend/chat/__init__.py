"""Conversations in, and messages out: chat templates, tool calls and reasoning."""
