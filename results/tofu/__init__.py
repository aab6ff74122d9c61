"""A federated TOFU (Maini et al., 2024), in which whole authors belong to sites."""
