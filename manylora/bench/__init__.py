"""`manylora bench`: the same requests with no adapter and with many, in turns."""
