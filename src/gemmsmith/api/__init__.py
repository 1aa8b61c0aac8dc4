"""The public operations, and the path from a call to a launch."""
