"""Files: saved models and event lists."""
