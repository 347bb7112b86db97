"""From settings to a running Trainer."""
