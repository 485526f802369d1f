"""Argument checks and output shapes, written once for fake and real tensors.

Shapes: T packed tokens, S segments, H heads, D head size, R rotated channels.
"""
