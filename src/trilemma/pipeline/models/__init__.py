"""Small local models: embedders, cross-encoders and classifiers, on ONNX Runtime."""
