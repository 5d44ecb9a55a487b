"""TensorFlow graphs, SavedModels and checkpoints, read and written without TensorFlow."""
