"""The ways of feeding a tower, one in each file."""
