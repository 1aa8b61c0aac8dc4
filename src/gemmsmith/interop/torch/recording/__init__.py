"""A call as one PyTorch operator, for whatever records, fakes or transforms operators."""
