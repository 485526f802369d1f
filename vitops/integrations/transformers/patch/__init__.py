"""`patch` and `unpatch`: which methods are replaced, and the proof that this changes no answer."""
