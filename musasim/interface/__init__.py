"""The contract that both backends keep. Names that start with `_` are a backend's hooks."""
