"""A Flower app that reads digits. The ten lines that it adds or changes are marked "FUGAS"."""

from fugas_app import shield_ray

shield_ray()  # Optional: keeps a simulation's Ray from asking cloud metadata addresses.
