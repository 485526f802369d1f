"""Towers that take `grid_thw`, and do more with it than `Grid` knows."""
