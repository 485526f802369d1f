"""Step 3: the families of packed towers in transformers, and its attention interface."""
