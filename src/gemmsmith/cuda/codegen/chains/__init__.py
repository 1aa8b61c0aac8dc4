"""The Hopper kernel for `f(a @ b) @ c`, whose middle matrix never leaves the registers."""
