"""From a call's operands to its launch: the handle, the call cache and the executor."""
