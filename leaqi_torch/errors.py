"""The one exception that stands for a user's mistake."""


class LeaqiError(Exception):
    """Bad input or settings. The message names the cause and what to do about it."""
