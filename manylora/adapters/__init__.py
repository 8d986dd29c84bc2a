"""What an adapter is: its name, its version, mixes of several, and each rank's slice of it."""
