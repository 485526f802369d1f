"""How a family's tower is patched: which methods are replaced, and the proof that this changes no answer."""
