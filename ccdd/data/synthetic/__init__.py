"""Generated corpora, whose true entropy is known."""
