"""The device's memory."""

total_memory = 2**40


def get_total_memory(device):
    return total_memory


def get_offload_stream(device):
    return None


def sync_stream(device, stream):
    assert stream is None


def current_stream(device):
    return None


def cast_to(weight, dtype, device, non_blocking, stream):
    assert (weight.device, dtype, stream) == (device, None, None)
    return weight
