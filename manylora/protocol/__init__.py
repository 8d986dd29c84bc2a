"""Every message that crosses a process, and the checks of the values in them. Nothing here imports torch."""
