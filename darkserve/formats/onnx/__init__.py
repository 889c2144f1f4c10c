"""Reading a YOLO detector or classifier from an ONNX file, by its structure. `reader.py` has the steps."""
