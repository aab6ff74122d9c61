"""`fast-retrain` beside Retrain, in many regimes of training."""
