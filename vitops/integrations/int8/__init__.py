"""`quantize`: int8 linear layers in the blocks of any encoder."""
