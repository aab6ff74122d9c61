"""Each probe's half at the site: it plants, and it measures. The audit has the half that judges."""
