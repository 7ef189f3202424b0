"""Errors and warnings that are both ours and scikit-learn's, so that a handler or filter for either one catches them.

They stand apart because scikit-learn takes seconds to import, and `gemd predict` does without it.
"""

from sklearn import exceptions

from gemd_plugin import errors


class NotFittedError(errors.NotFittedError, exceptions.NotFittedError):
    pass


class DataConversionWarning(errors.DataWarning, exceptions.DataConversionWarning):
    pass
