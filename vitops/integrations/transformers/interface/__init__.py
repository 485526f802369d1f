"""Our ops behind transformers' attention interface, for any model: by name, or by `patch(attention_only=True)`."""
