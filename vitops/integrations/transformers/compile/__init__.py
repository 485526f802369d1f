"""`compile`: one compiled block, shared by every layer and every image size.

The blocks hold all but a sliver of a tower's work. What is around them stays eager, so image counts and
output options never reach the compiler, and depth adds nothing to the cold start.
"""
