"""The errors that the package raises."""


class LayeredError(RuntimeError):
    """The base of every error here. It is a `RuntimeError`, as `torch.matmul`'s errors are."""


class InvalidInputError(LayeredError, ValueError):
    """An argument has the wrong shape, dtype, device or value."""


class InvalidConfigError(LayeredError, ValueError):
    """A strategy is malformed, or its choices contradict each other or the problem."""


class LineSizeError(LayeredError, ValueError):
    """A forced choice doesn't suit the alignment or the packing of a tensor."""


class UnavailableError(LayeredError):
    """This device, or this installation, can't do what was asked."""
