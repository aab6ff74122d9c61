"""What a run keeps on disk. docs/format.md describes it."""
