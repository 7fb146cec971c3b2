"""Using a trained model on rows and on files."""
