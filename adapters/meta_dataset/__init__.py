"""Meta-Dataset's records, read and written without TensorFlow."""
