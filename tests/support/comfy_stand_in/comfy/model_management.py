"""The device's memory."""

total_memory = 2**40


def get_total_memory(device):
    return total_memory
