"""transformers' packed vision towers on our ops."""
