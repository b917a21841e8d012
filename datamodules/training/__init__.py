"""All that knows the Trainer: the cursor, resume, checkpoints and predictions."""
