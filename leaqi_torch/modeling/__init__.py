"""The model: a shared encoder, the policy, the difference classifier and their checkpoint."""
