"""What an op is: its schema, registration, autograd, autocast and Python wrapper."""
