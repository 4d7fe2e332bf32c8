"""A tagger for others: as a checkpoint, an ONNX graph or a distilled student."""
