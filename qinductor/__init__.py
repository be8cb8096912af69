"""A ``torch.compile`` backend that runs existing models in FP8 or INT8.

    model = torch.compile(model, backend="qinductor")

The names exported here are the public interface. Everything else is internal; from the top down:

    backend, activations, cli   the front ends
    passes/                     rewrite Dynamo's graph into qinductor ops
    lowerings/                  offer each op's kernels to Inductor's autotuner
    weights/                    keep quantized copies in step with the model's weights
    templates/                  the Triton kernels
    layouts/                    how a quantized weight is stored
    ops/                        each op's PyTorch definition
    options, tiles, hardware, reporting, _torch
"""

from qinductor import ops
from qinductor.reporting import QinductorError, QinductorWarning, report

__all__ = ["QinductorError", "QinductorWarning", "ops", "report"]
