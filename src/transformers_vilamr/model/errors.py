"""The error that blames the input. It is here because the modelling files import nothing from outside their folder."""


class InputError(ValueError):
    """
    The user's data, files or settings cannot be used. The message gives the cause and the remedy.

    The commands print it as one line. Any other `ValueError` is a bug, and keeps its traceback.
    """
