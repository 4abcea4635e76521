"""Memory as such: its layout, who uses it on which stream, and the protocols that describe it."""
