"""All that TensorQL reads into a tensor's name is decided here: its layer, its pattern and its family."""
