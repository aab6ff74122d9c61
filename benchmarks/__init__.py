"""Speed and memory measurements. docs/performance.md explains them."""
