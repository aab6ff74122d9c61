"""What the audit plants in the training data, so that it can look for it later."""
