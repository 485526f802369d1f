"""Step 2: stacks of blocks that attend, in any model. It imports no transformers.

The blocks hold all but a sliver of an encoder's work. What is around them stays eager, so image counts and output
options never reach the compiler, and depth adds nothing to the cold start.
"""
