"""The example corpus, installed as ``leaqi_torch.example``."""
