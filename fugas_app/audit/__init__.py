"""Judge, from stored scores, whether a model still shows the data to forget."""
