"""Step 1: one call of SDPA, on our op where that can express it and is faster. It knows nothing of any model."""
