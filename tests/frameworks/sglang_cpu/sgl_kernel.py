"""Stands in for SGLang's compiled kernels, which it imports even where torch does all the work."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments, **keywords):
        raise NotImplementedError(f"SGLang has called sgl_kernel.{name}, which is only a placeholder here")

    return missing
