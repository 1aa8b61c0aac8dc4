"""The `cp.async` pipeline, with `mma.sync` or plain multiply-adds. It runs on every target."""
