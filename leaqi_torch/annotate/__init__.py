"""A browser page on which people answer the learner's questions, while it trains on a thread."""
