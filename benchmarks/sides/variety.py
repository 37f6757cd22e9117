"""A reward that costs nothing, and differs between almost any two completions."""


def variety(completions, **_):
    texts = [one if isinstance(one, str) else one[0]["content"] for one in completions]
    return [len(set(text)) / 50 + len(text) / 1000 for text in texts]
