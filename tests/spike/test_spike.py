"""The spike schedule and the step cache, in a loop of one's own."""

import contextlib
import itertools

import diffusers
import pytest
import torch
import torch.nn.functional as F
from attention_inputs import attend, heads
from block_definitions import Definitions
from families import BLOCKS, block_of, sdxl
from helpers import assert_ran_on_kernels, cloned, compiled, fusions, sqnr
from models import flux_block
from schedules import kinds, variants  # noqa: F401

import qinductor
from benchmarks import denoisers
from qinductor import SpikeSchedule, backend
from qinductor.ops import fused
from qinductor.passes.analysis import nodes
from qinductor.spike import steps

# ruff: noqa: F811

sdpa = F.scaled_dot_product_attention


def layer(x):
    return sdpa(x, x, x)


def run_steps(schedule, count, call, **given):
    schedule.start(count)
    results = []
    for index in range(count):
        with schedule.step(index, **given):
            results.append(call(index))
    return results


def test_settings_decide_each_step_and_none_compiles_again(variants):
    run, x, schedule = compiled(layer), heads(300), SpikeSchedule()
    for settings, count, expected in [
        ({}, 28, "d" * 14 + "sr" * 7),
        ({}, 5, "dddsr"),
        ({"switch_pct": 0.28}, 25, "d" * 7 + "sr" * 9),  # 0.28 * 25 is a little over 7
        ({"switch_pct": 0, "tau": 0.5, "cap_pct": 0.9}, 3, "srs"),
        ({"cache": False}, 3, "sss"),
        ({"cache": True, "spike": False}, 4, "drdr"),
        ({"cache": False}, 2, "dd"),
        ({"cache": True, "spike": True, "switch_pct": 1}, 2, "dd"),
    ]:
        for name, value in settings.items():
            setattr(schedule, name, value)
        run_steps(schedule, count, lambda _: run(x))
        assert (kinds(variants), schedule.cache_bytes) == (expected, 0)
    assert qinductor.report().graphs == 1


@pytest.mark.parametrize(
    "bad",
    [
        {"switch_pct": 50},
        {"switch_pct": -0.1},
        {"tau": 1.01},
        {"tau": float("nan")},
        {"tau": "0.1"},
        {"cap_pct": 0},
        {"cap_pct": True},
        {"coverage": 0},
        {"coverage": None},
        {"cache_gib": -1},
        {"spike": "no"},
        {"cache": None},
    ],
)
def test_a_value_out_of_range_is_an_error_and_changes_nothing(bad):
    ((name, value),), schedule = bad.items(), SpikeSchedule()
    for attempt in (lambda: SpikeSchedule(**bad), lambda: setattr(schedule, name, value)):
        with pytest.raises(ValueError, match=f"{name}=.*must be"):
            attempt()
    assert repr(schedule) == repr(SpikeSchedule(0.5, None, 1, True, True, coverage=0.99, cache_gib=None))


def test_tau_takes_the_place_of_coverage():
    for settings, rule in (
        ({}, (0.99, 0, 1)),
        ({"tau": 0}, (1, 0, 1)),
        ({"tau": 0.05, "cap_pct": 0.45}, (1, 0.05, 0.45)),
    ):
        with pytest.warns(match="no effect"):
            assert run_steps(SpikeSchedule(0, **settings), 1, lambda _: steps.current().selection[:3]) == [
                rule
            ]


def test_misuse_is_explained():
    schedule = SpikeSchedule()
    with pytest.raises(ValueError, match="start"), schedule.step(0):
        pass
    with pytest.raises(ValueError, match="steps=0"):
        schedule.start(0)
    schedule.start(2)
    with pytest.raises(ValueError, match="steps 0 to 1"), schedule.step(2):
        pass
    with pytest.raises(ValueError, match="two counts"), schedule.step(0, text_tokens=512):
        pass
    with pytest.raises(AttributeError):
        schedule.cap = 0.5
    with pytest.raises(TypeError, match="not to a Linear"):
        schedule.attach(torch.nn.Linear(1, 1))
    with pytest.warns(qinductor.QinductorWarning, match="no effect") as caught:
        run_steps(schedule, 6, lambda _: layer(heads(8)))
    assert len(caught) == 1


def test_the_cache_is_kept_apart_by_layer_and_branch(variants):
    run, schedule = compiled(layer), SpikeSchedule(switch_pct=0, spike=False)
    given = {(branch, place): heads(20) for branch in ("cond", "uncond", None, 0) for place in range(2)}
    schedule.start(2)
    for index, order in enumerate((["cond", "uncond", None, 0], ["uncond", None, "cond", 0])):
        for branch in order:
            with schedule.step(index, branch=branch or None):  # two have no name
                for x in (given[branch, place] for place in range(2)):
                    assert torch.equal(run(x + index), layer(x))
        assert schedule.cache_bytes == (8 * x.nbytes, 0)[index]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_cache_is_dropped_by_a_new_run_a_gap_and_a_new_shape(variants, dynamic):
    run, schedule = compiled(layer, dynamic), SpikeSchedule(switch_pct=0, spike=False)
    for interruption, index, tokens in ((lambda: schedule.start(6), 1, 20), (int, 3, 20), (int, 1, 24)):
        schedule.start(6)
        with schedule.step(0):
            run(heads(20))
        interruption()
        with schedule.step(index):
            assert torch.equal(run(x := heads(tokens)), layer(x))
        assert (kinds(variants), schedule.cache_bytes) == ("dd", 0)


def test_a_graph_from_before_the_schedule_does_not_ignore_it(variants):
    run, x = compiled(layer, attention="fp8"), heads(300)
    run(x)
    run_steps(SpikeSchedule(), 4, lambda _: run(x))
    run(x)
    assert variants[-1] is variants[0]  # which returns nothing for a cache
    assert kinds(variants) == "d" + "ddsr" + "d"


def test_masked_attention_is_cached_and_cross_attention_is_left_alone(variants):
    def both(x, text):
        return sdpa(x, x, x, x[0, 0, :, :1] > -9), sdpa(x, text, text)

    run, text, given = compiled(both), heads(7), [heads(300), heads(300)]
    _, (masked, crossed) = run_steps(SpikeSchedule(switch_pct=0), 2, lambda index: run(given[index], text))
    assert torch.equal(masked, both(given[0], text)[0])
    assert torch.equal(crossed, both(given[1], text)[1])
    assert "stays dense: its mask may differ between queries" in str(qinductor.report())


def test_keys_behind_a_cached_prefix_are_self_attention(variants):
    def prefixed(x, prefix):
        keys = torch.cat([prefix, x[:, :1]], 2).repeat_interleave(2, 1)
        return sdpa(x, keys, keys)

    run, given = compiled(prefixed), (heads(300), heads(77, count=1))
    sparse, _ = run_steps(SpikeSchedule(0, coverage=1), 2, lambda _: run(*given))
    torch.testing.assert_close(sparse, prefixed(*given))
    assert kinds(variants) == "sr"


def test_a_prompt_as_long_as_the_image_is_still_a_prompt_and_stays_in_fp8(variants):
    project = torch.nn.Linear(32, 32)

    def both(x, text):
        return layer(x), sdpa(project(x), project(text), text)

    run, x, text = compiled(both, scheme="none", attention="fp8"), heads(300), heads(300)
    dense, sparse, reusing = run_steps(SpikeSchedule(0.3), 3, lambda _: run(x, text)[1])
    assert (kinds(variants), fusions()["spike attention"], fusions()["fp8 attention"]) == ("dsr", 1, 2)
    assert torch.equal(dense, sparse)
    assert torch.equal(dense, reusing)


def test_heads_that_are_inputs_of_their_own_are_taken_at_every_size(variants):
    run = compiled(lambda q, k, v: sdpa(q, k, v), attention="fp8")
    for queries, keys, expected in ((200, 200, "sr"), (300, 300, "sr"), (300, 200, "dd"), (400, 400, "sr")):
        given = heads(queries), heads(keys), heads(keys)
        schedule = SpikeSchedule(0)
        with pytest.warns(match="no effect") if expected == "dd" else contextlib.nullcontext():
            run_steps(schedule, 2, lambda _, given=given: run(*given))
        assert kinds(variants) == expected
    assert fusions()["fp8 attention"] == qinductor.report().graphs == 3


def test_a_model_with_dynamic_images_around_its_blocks_is_split(variants):
    model, inputs = sdxl()
    run = compiled(model.eval(), dynamic=True, fullgraph=False, scheme="int8")
    first, second = run_steps(SpikeSchedule(0, spike=False), 2, lambda _: run(**inputs).sample)
    assert (kinds(variants), torch.equal(first, second)) == ("dr", True)


@pytest.mark.parametrize("layers", [(2, 1), (1, 2)])
def test_a_layer_that_is_left_out_of_one_step_is_warned_of(variants, layers):
    run, x = compiled(layer), heads(20)
    with pytest.warns(qinductor.QinductorWarning, match="more or fewer layers"):
        run_steps(SpikeSchedule(0), 2, lambda index: [run(x) for _ in range(layers[index])])


def gemm_columns(gm):
    return sum(
        nodes.value(n).shape[-1] for n in gm.graph.find_nodes(op="call_function", target=fused.scaled_mm)
    )


@pytest.mark.parametrize(
    ("spelling", "kind", "dynamic", "halves"),
    [
        pytest.param("diffusers", "single", False, False, marks=pytest.mark.short),
        ("diffusers", "double", False, False),
        ("bfl", "single", True, False),
        ("comfyui", "double", False, False),
        ("comfyui", "single", False, True),
    ],
)
def test_reuse_gives_the_same_bits_without_q_k_and_v(variants, monkeypatch, spelling, kind, dynamic, halves):
    monkeypatch.setattr(backend, "selector", lambda _: Definitions() if halves else None)
    block, arguments, _ = flux_block(spelling, kind, image=300, dtype=torch.float32)
    run = compiled(block, dynamic, scheme="int8")
    dense, sparse, reused = run_steps(SpikeSchedule(0.3, cap_pct=0.45), 3, lambda _: run(*cloned(arguments)))
    assert all(map(torch.equal, sparse, reused))
    assert not torch.equal(sparse[-1], dense[-1])
    if not (dynamic or halves):  # otherwise the rest is Inductor's to drop
        assert gemm_columns(variants[1]) - gemm_columns(variants[2]) == 3 * 64 * (1 + (kind == "double"))
    assert kinds(variants) == "dsr"


@pytest.mark.parametrize("family", BLOCKS)
def test_each_family_takes_the_schedule(variants, family):
    block, args, kwargs = block_of(family, torch.float32)
    run = compiled(block, scheme="int8")
    first, second = run_steps(SpikeSchedule(0), 2, lambda _: run(*args, **kwargs))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert (kinds(variants), fusions()["cached attention"]) == ("sr", 1)


@pytest.mark.parametrize("name", [name for name in denoisers.DENOISERS if name != "FLUX.1"])
def test_each_denoiser_takes_the_schedule_and_shows_where_its_text_is(variants, name):
    model, inputs = denoisers.build(name, "cpu", tiny=True, dtype=torch.float32)
    expected = model(**inputs, return_dict=False)[0]
    pipeline, texts = OneModel(model), []
    model.compile_repeated_blocks(backend="qinductor", options={"scheme": "none", "min_features": 0})
    SpikeSchedule(0).attach(pipeline)
    model.register_forward_pre_hook(lambda *_: texts.append(steps.current().selection[3:]))
    for actual in pipeline(inputs):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)  # all of it fits one block
    ran = kinds(variants)
    assert ran.count("s") == ran.count("r") > 0
    assert texts[0] == TEXT[name]


TEXT = {"FLUX.2 klein": (8, 0), "Z-Image": (0, 96), "Krea 2": (24, 0), "MiniMax H3": (19, 0)}
TEXT |= {"Qwen-Image": (77, 0), "Qwen-Image 2.1": (77, 0), "LTX-2": (0, 0), "Wan 14B": (0, 0)}


class OneModel:
    """Its model has the name of H3's second one, and gets by position what Z-Image's does."""

    def __init__(self, model):
        self.transformer_ref, self.scheduler = model, diffusers.EulerDiscreteScheduler()

    def __call__(self, inputs):
        self.scheduler.set_timesteps(2)
        args, kwargs, results = *((inputs.values(), {}) if "x" in inputs else ((), inputs)), []
        for timestep in self.scheduler.timesteps:
            results.append(self.transformer_ref(*args, **kwargs, return_dict=False)[0])
            self.scheduler.step(x := torch.zeros(1), timestep, x)
        return results


def test_layers_that_the_cache_has_no_room_for_attend_again(variants):
    run, x = compiled(layer), heads(256)
    schedule = SpikeSchedule(0, cache_gib=2.5 * x.nbytes / 2**30)

    def call(index, branch):
        with schedule.step(index, branch=branch):
            return [run(x + index) for _ in range(2)], schedule.cache_bytes

    schedule.start(2)
    with pytest.warns(qinductor.QinductorWarning, match="cache is full") as caught:
        held = [call(*step)[1] for step in itertools.product(range(2), "ab")]
    assert max(held) == 2 * x.nbytes
    assert (kinds(variants), len(caught)) == ("ssss" + "rrss", 1)


GPU_CASES = [
    ("exact", 128, "reduce-overhead"),
    ("fp8", 128, "reduce-overhead"),
    ("int8", 128, None),
    ("fp8", 64, None),
]


@pytest.mark.parametrize(
    ("kind", "width", "mode"),
    [
        pytest.param("exact", 32, None, marks=pytest.mark.short),
        *(pytest.param(*case, marks=pytest.mark.gpu) for case in GPU_CASES),
    ],
)
def test_under_inductor_sparse_steps_match_the_definition_and_the_cache_survives_writes(
    kernels, kind, width, mode
):
    def scaled(q, k, v):
        return sdpa(q, k, v).mul_(2) if kind != "exact" else sdpa(q, k, 2 * v)

    run, least = compiled(scaled, dynamic=True, attention=kind, mode=mode), 45 if kind == "exact" else 22
    for tokens in (260, 390) + (390, 390) * bool(mode):
        q, k, v = (heads(tokens, width, dtype=torch.float16, device=kernels) for _ in range(3))

        def call(index, q=q, k=k, v=v):
            kept = (result := run(q, k, v + index)).clone()
            result.zero_()
            return kept

        sparse, reused = run_steps(SpikeSchedule(0, cap_pct=0.3), 2, call, text_tokens=(0, 2))
        masked = attend(q, k, v, coverage=0.99, cap_pct=0.3, text=(0, 2))
        assert torch.equal(sparse, reused)
        assert sqnr(sparse, 2 * masked) > least > sqnr(sparse, scaled(q, k, v))
    (widest,) = run_steps(SpikeSchedule(0, tau=0, cap_pct=1), 1, call)
    assert sqnr(widest, scaled(q, k, v)) > least
    assert qinductor.report().graphs == 1
    assert_ran_on_kernels()
