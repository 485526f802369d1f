"""The `vitops` backend of `torch.compile`: our attention, and a pass over Inductor's CPU ops."""
