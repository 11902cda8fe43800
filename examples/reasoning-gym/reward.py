def score(completions, answer, **kwargs):
    """1 if the first word after the question's "=" is the answer."""
    return [float(first_word(reply) == right) for reply, right in zip(completions, answer, strict=True)]


def first_word(reply):
    return next(iter(reply.split()), "").rstrip(".,")
