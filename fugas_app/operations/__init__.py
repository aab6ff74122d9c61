"""What the command line and the Python API both do: check the input, then run a job."""
