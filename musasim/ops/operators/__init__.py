"""The operators. Each checks its arguments, infers shapes and calls kernel functions."""
