"""The learner: which words to ask about, and when to trust the heuristic."""
