"""Decides what each step computes, and who holds KV blocks and adapter memory."""
