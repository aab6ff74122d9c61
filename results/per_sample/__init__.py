"""The comparisons that are judged by U-LiRA."""
