"""PyTorch: its tensors, its autograd, its modules and its compiler."""
