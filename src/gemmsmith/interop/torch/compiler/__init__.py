"""The passes of the back end for `torch.compile`."""
