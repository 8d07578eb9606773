"""A fit's state: starting it, resuming it, files and devices."""
