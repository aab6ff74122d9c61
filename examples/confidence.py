"""A metric of your own: how sure the model is of the data to forget, and of unseen data."""

import torch


@torch.no_grad()
def confidence(model, forgotten, test):
    def mean(samples):
        total = sum(model(batch.inputs).softmax(dim=1).amax(dim=1).sum() for batch in samples)
        return (total / len(samples), len(samples)) if len(samples) else None

    return {"sure_of_forgotten": mean(forgotten), "sure_of_unseen": mean(test)}
