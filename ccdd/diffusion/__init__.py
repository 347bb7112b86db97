"""The mathematics: schedules, noising processes, objectives and likelihood bounds. Tensors in, tensors out."""
