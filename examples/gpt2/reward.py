import re

PRAISE = {"good", "great", "excellent", "amazing", "wonderful", "fantastic", "perfect", "nice", "beautiful", "best"}
DENIAL = {"not", "never", "no", "t"}


def score(completions, **kwargs):
    """1 for a word of praise that is not denied."""
    replies = [set(re.findall("[a-z]+", completion.lower())) for completion in completions]
    return [float(bool(words & PRAISE) and not words & DENIAL) for words in replies]
