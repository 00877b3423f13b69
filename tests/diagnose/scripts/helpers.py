"""Another of the user's files."""


def summarise(model):
    values = next(model.parameters()).detach().flatten()[:8].repeat(20_000)
    return values.sort()  # sort
