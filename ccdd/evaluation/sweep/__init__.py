"""Sample quality against network passes."""
