"""The methods of `Function` that train and test it."""


class Fitting:
    """A base of `Function`. The work is done by `graphkit.train`, which builds on this package."""
