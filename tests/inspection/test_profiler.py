import gzip
import json

import pytest

import autodiff as ad
import nn
from autodiff import profiler
from autodiff.core import mode


def test_events_nest_and_add_up(tmp_path):
    model, x = nn.Linear(4, 3), ad.ones(2, 4)
    with profiler.profile(record_shapes=True, profile_memory=True, with_stack=True) as profile:
        with profiler.record_function("forward"):
            y = model(x).exp().exp()
        y.sum().backward()
    block = profile.events()[0]
    assert block.name == "forward" and [event.name for event in block.cpu_children][-2:] == ["exp", "exp"]
    assert block.cpu_time_total == pytest.approx(
        block.self_cpu_time_total + sum(x.cpu_time_total for x in block.cpu_children)
    )
    sums = {event.key: event for event in profile.key_averages(group_by_input_shape=True)}
    assert (sums["exp"].count, sums["exp"].input_shapes, sums["exp"].cpu_memory_usage) == (2, [[2, 3]], 48)
    assert sums["exp backward"].count == 2 and __file__ in block.cpu_children[-1].stack[0]
    table = profile.key_averages().table(sort_by="count", row_limit=2)
    assert "exp" in table and "forward" not in table and "Self CPU time total" in table
    with pytest.raises(ValueError, match="sort_by"):
        profile.key_averages().table(sort_by="speed")
    profile.export_chrome_trace(tmp_path / "trace.json.gz")
    trace = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    assert [(x["name"], x["dur"]) for x in trace] == [(x.name, x.cpu_time_total) for x in profile.events()]


@pytest.mark.parametrize("skip_first_wait", [0, 1])
def test_schedule_is_pytorchs(torch, skip_first_wait):
    options = {"wait": 2, "warmup": 1, "active": 3, "repeat": 2, "skip_first": 3, "skip_first_wait": skip_first_wait}
    ours, theirs = profiler.schedule(**options), torch.profiler.schedule(**options)
    assert [ours(step).name for step in range(20)] == [theirs(step).name for step in range(20)]


def test_a_schedule_records_its_active_steps_alone():
    cycles = []

    def keep(profile):
        cycles.append([event.input_shapes[0][0] for event in profile.events() if event.name == "exp"])

    schedule = profiler.schedule(wait=1, warmup=1, active=2)
    with profiler.profile(schedule=schedule, on_trace_ready=keep, record_shapes=True) as profile:
        for step in range(9):
            ad.ones(step).exp()
            profile.step()
    assert cycles == [[2, 3], [6, 7]] and not mode.handlers


def test_the_older_spelling_and_an_error_in_the_block():
    with pytest.raises(ZeroDivisionError), ad.autograd.profiler.profile() as profile:
        ad.ones(2).sin()
        profiler.record_function("failing")(lambda: 1 / 0)()
    assert "sin" in str(profile) and profile.function_events[-1].name == "failing" and not mode.handlers
    with ad.autograd.profiler.profile(enabled=False) as nothing:
        assert nothing is None and not mode.handlers


def test_flops_are_pytorchs(torch):
    from torch.utils.flop_counter import FlopCounterMode

    def count(lib, counter):
        layers = lib.nn.Conv2d(2, 4, 3), lib.nn.ConvTranspose2d(4, 3, 2, 2), lib.nn.ReLU(), lib.nn.Linear(8, 5)
        with counter:
            y = lib.nn.Sequential(*layers)(lib.ones(2, 2, 6, 6))
            (lib.einsum("ncij,jk->nik", y[:, :1], lib.ones(5, 7)).sum() + (y @ y.mT).sum()).backward()
        counts = counter.get_flop_counts()
        return counter.get_total_flops(), sum(counts["Sequential.1"].values())

    assert count(ad, profiler.FlopCounterMode(display=False)) == count(torch, FlopCounterMode(display=False))
    with profiler.profile(with_flops=True) as profile:
        nn.Linear(300, 500)(ad.ones(400, 300)).relu()
    assert profile.key_averages().total_average().flops == 2 * 300 * 400 * 500 and not mode.handlers
