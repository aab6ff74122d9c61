"""Shadow trainings, each of which runs a whole federation inside one worker."""
