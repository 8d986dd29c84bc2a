"""The kinds of request: what each does with a step's outputs."""
