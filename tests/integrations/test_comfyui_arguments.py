"""What the nodes make of a block's arguments, and of the LoRAs that ComfyUI would merge on every call."""

from types import SimpleNamespace

import pytest
import torch

from qinductor.integrations.comfyui import arguments, loras


def test_segments_that_cover_the_tokens_become_a_row_for_each_token():
    x, segments = torch.zeros(7, 4), [(0, 2, 1), (2, 4, torch.tensor([5, 2])), (4, 7, 0)]
    (_, [(start, stop, rows)]), _ = arguments.made_alike((x, segments), {})
    assert (start, stop, rows.tolist()) == (None, None, [1, 1, 5, 2, 0, 0, 0])
    for other in (segments[:2], segments[::2], [(0, 7)], []):
        assert arguments.made_alike((x, other), {})[0][1] is other


class LoRAAdapter:
    def __init__(self, rows, rank, alpha=None, dora=None):
        self.weights = torch.randn(rows, rank), torch.randn(rank, 8), alpha, None, dora, None


def factors_of(*patches):
    function = SimpleNamespace(is_lowvram_patch=True, key="weight", patches={"weight": patches})
    return loras.factors_of([function], (12, 8), torch.empty(0))


def test_loras_of_a_whole_layer_and_of_its_parts_become_one_pair_of_factors():
    whole, part = LoRAAdapter(12, 2), LoRAAdapter(4, 3, alpha=6.0)
    up, down = factors_of((0.5, whole, 1.0, None, None), (-1.0, part, 1.0, (0, 4, 4), None))
    expected = 0.5 * whole.weights[0] @ whole.weights[1]
    expected[4:8] -= 2 * part.weights[0] @ part.weights[1]
    torch.testing.assert_close(up @ down, expected)


@pytest.mark.parametrize(
    "patch",
    [
        (1.0, LoRAAdapter(12, 2, dora=torch.ones(12, 1)), 1.0, None, None),
        (1.0, LoRAAdapter(12, 2), 0.5, None, None),
        (1.0, LoRAAdapter(12, 2), 1.0, (1, 0, 8), None),
        (1.0, LoRAAdapter(12, 2), 1.0, None, torch.neg),
        (1.0, LoRAAdapter(6, 2), 1.0, None, None),
        (1.0, ("diff", (torch.ones(12, 8),)), 1.0, None, None),
    ],
)
def test_any_other_patch_leaves_the_whole_layer_to_comfyui(patch):
    assert factors_of((1.0, LoRAAdapter(12, 2), 1.0, None, None), patch) is None


def test_blocks_that_cache_their_keys_by_number_share_a_graph():
    class Cache(dict):
        put = dict.__setitem__

    def attention(cache, block_index):
        def attend(k):
            if cache is not None:
                cache.put(block_index, 2 * k)
            return k + 1

        return attend

    graphs, cache = [], Cache()
    block = torch.compile(
        lambda x, attend: attend(x), backend=lambda gm, _: graphs.append(gm) or gm, fullgraph=True
    )
    for index in range(3):
        with arguments.storing_later(attention(cache, index)) as attend:
            assert block(torch.tensor(index), attend) == index + 1
    assert (len(graphs), cache) == (1, {0: 0, 1: 2, 2: 4})
