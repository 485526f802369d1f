"""What brings the kernels of others to our contract."""
