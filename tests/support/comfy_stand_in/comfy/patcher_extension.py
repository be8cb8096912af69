"""The points at which a node can wrap a run, or be told of its end."""


class CallbacksMP:
    ON_CLEANUP, ON_DETACH = "cleanup", "detach"


class WrappersMP:
    PREPARE_SAMPLING, SAMPLER_SAMPLE, APPLY_MODEL = "prepare", "sample", "apply"


def wrapped(function, wrappers, class_obj=None):
    """Each wrapper's first argument calls the rest of the chain. The first to be added is outermost."""

    def executor(*args, **kwargs):
        if not wrappers:
            return function(*args, **kwargs)
        return wrappers[0](wrapped(function, wrappers[1:], class_obj), *args, **kwargs)

    executor.class_obj = class_obj
    return executor
