"""Training across processes, on torch.distributed."""
