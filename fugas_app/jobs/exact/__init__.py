"""The jobs for `train.mode=exact`: sites join, requests are honoured, and the head is compared."""
