"""A sampler's run."""

import itertools

from comfy import model_management
from comfy.patcher_extension import CallbacksMP, WrappersMP, wrapped

memory_asked = []  # by each run, for all but the weights


def sample(patcher, noise, text, sigmas, *, midpoints=False):
    """Euler's method. With ``midpoints`` it also calls the model within each step, as second orders do."""
    model = patcher.model

    def prepare(patcher, noise_shape, conds):
        memory_asked.append(model.memory_required(noise_shape, cond_shapes={}))
        patcher.load(in_part=patcher.model_size() > model_management.total_memory)

    def slope(x, sigma):
        options = patcher.model_options.get("transformer_options", {}) | {"uuids": ["positive"]}
        apply = wrapped(model.apply_model, patcher.hooks_of(WrappersMP.APPLY_MODEL), model)
        return apply(x, sigma.reshape(1), None, text, None, options)

    def steps(guider, sigmas, x):
        for now, then in itertools.pairwise(sigmas):
            direction = slope(x, now)
            if midpoints:
                direction = slope(x + (then - now) / 2 * direction, (now + then) / 2)
            x = x + (then - now) * direction
        return x

    wrapped(prepare, patcher.hooks_of(WrappersMP.PREPARE_SAMPLING))(patcher, noise.shape, {})
    try:
        return wrapped(steps, patcher.hooks_of(WrappersMP.SAMPLER_SAMPLE))(None, sigmas, noise)
    finally:
        for callback in patcher.hooks_of(CallbacksMP.ON_CLEANUP):
            callback(patcher)
