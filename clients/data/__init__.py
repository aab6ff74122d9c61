"""Reading, splitting and selecting data. Nothing here imports torch unless the source needs it."""
