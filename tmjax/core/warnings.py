"""The warnings that tmjax issues."""


class ConvergenceWarning(UserWarning):
    """An eager fit or solve ended without converging."""
