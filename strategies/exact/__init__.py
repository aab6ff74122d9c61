"""An exact head: ridge regression on frozen features, solved from sums that each site sends once.

Leaving a site's sums out is retraining (Fed3R, Fanì et al., 2024). All that is computed here
follows from the retained sums alone, taken in a fixed order and on one thread.
"""
