"""`enable`: serve each model as transformers or timm loads it, inside code that we cannot edit."""
