"""EleutherAI's lm-eval, on any model that `ccdd.load` opens."""
