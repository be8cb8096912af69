"""Every private name of torch that qinductor uses, and the differences between torch 2.11 and 2.16."""

from qinductor._torch.allocator import *  # noqa: F403
from qinductor._torch.dynamo import *  # noqa: F403
from qinductor._torch.inductor import *  # noqa: F403
from qinductor._torch.limits import *  # noqa: F403
from qinductor._torch.replay import *  # noqa: F403
from qinductor._torch.stack import *  # noqa: F403
from qinductor._torch.tensors import *  # noqa: F403
from qinductor._torch.tracer import *  # noqa: F403
from qinductor._torch.wrapper import *  # noqa: F403
