"""A site's half of an exact head: its samples' features, and the sums that it sends of them."""
