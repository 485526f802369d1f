"""`export_onnx`: a program of our ops, as a file of standard ONNX ops."""
