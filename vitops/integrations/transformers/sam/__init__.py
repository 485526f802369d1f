"""SAM's attention, which many towers of transformers have copied. It is known by what it computes, not by its name.

Only the attention module's `forward` is replaced. The blocks around it are an ordinary stack, and compile as one.
"""
