"""Moving between devices, and the errors that must leave the process usable."""

import copy
import io
import threading

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from nn import functional as F


def test_values_and_gradients_cross_both_ways():
    x = ad.arange(6.0).reshape(2, 3).requires_grad_()
    y = x.T.cuda()
    assert y.is_cuda and str(y.device) == "cuda:0" and y.to("cuda") is y and "device='cuda:0'" in repr(y)
    (y.square().cpu() * 2).sum().backward()
    assert x.grad.is_cpu and x.grad.tolist() == (4 * x).tolist()
    with pytest.raises(TypeError, match=r"\.cpu\(\)"):
        y.detach().numpy()
    with pytest.raises(TypeError, match=r"\.cpu\(\)"):
        np.asarray(y.detach())
    assert y.detach().numpy(force=True).tolist() == x.T.tolist()


def test_factories_follow_their_model():
    x = ad.ones(2, 3, device="cuda")
    made = [ad.zeros_like(x), ad.randn_like(x), x.new_full((2,), 7), x.new_tensor([1]), copy.deepcopy(x), x.bernoulli()]
    assert all(y.is_cuda for y in made) and made[2].tolist() == [7, 7]
    assert ad.zeros_like(x, device="cpu").is_cpu and ad.ones(2).type_as(x).is_cuda and ad.tensor(x).is_cuda
    x[0] = 5
    assert ad.ones(2, 3, device="cuda").tolist() == [[1] * 3] * 2


def test_layers_are_made_on_the_device_named():
    layers = [nn.Conv2d(2, 2, 1, device="cuda"), nn.TransformerEncoderLayer(2, 1, 2, device="cuda")]
    layers += [kind(2, 2, device="cuda") for kind in (nn.Linear, nn.Embedding, nn.GroupNorm, nn.LSTM, nn.GRUCell)]
    layers += [kind(2, device="cuda") for kind in (nn.BatchNorm1d, nn.LayerNorm, nn.PReLU)]
    assert all(x.is_cuda for x in nn.Sequential(*layers).state_dict().values())


@pytest.mark.parametrize("size", [3, 300])
@pytest.mark.parametrize(
    "mix", [ad.add, ad.matmul, F.linear, F.mse_loss, lambda a, b: ad.cat([a, b]), lambda a, b: ad.where(a > 0, a, b)]
)
def test_mixed_devices_raise(mix, size):
    here, there = ad.ones(size, size), ad.ones(size, size, device="cuda")
    for pair in ((here, there), (there, here)):
        with pytest.raises(RuntimeError, match="one device"):
            mix(*pair)
    assert mix(there, there).is_cuda


def test_single_numbers_indices_and_copies_may_come_from_the_cpu():
    x, scale = ad.arange(4.0, device="cuda"), ad.tensor(2.0, requires_grad=True)
    (x[ad.tensor([1, 3])] * scale).sum().backward()
    assert scale.grad.is_cpu and scale.grad.item() == 4
    assert x.copy_(ad.ones(4)).tolist() == ad.zeros(4).copy_(x).tolist() == [1] * 4


def test_bad_labels_and_indices_raise_and_change_nothing():
    scores, labels = ad.zeros(2, 3, device="cuda"), ad.tensor([0, 2], device="cuda")
    written = labels.clone().cpu().cuda()
    F.cross_entropy(scores, written)
    written[1] = 3
    for bad in (ad.tensor([0, 3], device="cuda"), labels + 1, written):
        for call in (F.cross_entropy, lambda x, y: F.embedding(y, x.T), lambda x, y: x[[0, 1], y]):
            with pytest.raises(IndexError, match="3 is out of range"):
                call(scores, bad)
        with pytest.raises(IndexError, match="3 is out of range"):
            scores[:, bad] = 1
    assert F.cross_entropy(scores, labels).item() == pytest.approx(np.log(3))


def test_running_out_of_memory_raises():
    with pytest.raises(MemoryError, match="memory"):
        ad.ones(2**20, 1, device="cuda") + ad.ones(2**20, device="cuda")
    assert ad.ones(3, device="cuda").sum().item() == 3


def test_what_has_no_gpu_form_raises():
    with pytest.raises((NotImplementedError, TypeError), match=r"\.cpu\(\)"):
        ad.linalg.eigvals(ad.eye(3, device="cuda"))
    with pytest.raises(RuntimeError, match="CUDA_VISIBLE_DEVICES"):
        ad.ones(1, device="cuda:1")


def test_a_stale_saved_value_raises():
    x = ad.ones(3, device="cuda", requires_grad=True)
    y = x.exp()
    y[1:].zero_()
    with pytest.raises(RuntimeError, match="overwritten"):
        y.sum().backward()


def small_model():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(), nn.Linear(16, 3))


def train(model, optimizer, steps):
    device = model[0].weight.device
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(ad.randn(5, 2, 4, 4, device=device)), ad.randint(3, (5,), device=device)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_a_run_resumes_on_either_device(first, second, tmp_path):
    models = [small_model().to(device) for device in (first, second)]
    optimizers = [optim.SGD(model.parameters(), 0.1, momentum=0.9) for model in models]
    train(models[0], optimizers[0], 2)
    nn.save(tmp_path / "run", models[0], optimizers[0])
    train(models[0], optimizers[0], 2)
    nn.load(tmp_path / "run", models[1], optimizers[1])
    train(models[1], optimizers[1], 2)
    for a, b in zip(*(model.state_dict().values() for model in models), strict=True):
        assert b.device.type == second
        np.testing.assert_allclose(a.cpu(), b.cpu(), atol=0 if first == second else 1e-5)


def test_a_model_moves_in_the_middle_of_training():
    model = small_model()
    optimizer = optim.Adam(model.parameters())
    for device in ("cpu", "cuda", "cpu"):
        train(model.to(device), optimizer, 1)
        assert all(x.device.type == x.grad.device.type == device for x in model.parameters())


def test_load_takes_a_map_location():
    ad.save({"x": ad.arange(3, device="cuda")}, file := io.BytesIO())
    for location in (None, "cuda"):
        x = ad.load(io.BytesIO(file.getvalue()), location)["x"]
        assert x.tolist() == [0, 1, 2] and x.is_cuda == bool(location)


def test_dlpack_shares_memory_both_ways(torch):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    ours = ad.arange(6, device="cuda").reshape(2, 3)
    theirs = torch.from_dlpack(ours.T)
    theirs[0, 1] = 9
    assert ours[1, 0].item() == 9
    with pytest.raises(IndexError, match="9"):
        ad.zeros(6, device="cuda")[ours]
    theirs = torch.ones(4, 2, device="cuda")[1:, 0]
    weight, ours = ad.ones(3, device="cuda", requires_grad=True), ad.from_dlpack(theirs)
    total = (weight * ours).sum()
    ours.add_(1)
    total.backward()
    assert theirs.tolist() == [2] * 3 and weight.grad.tolist() == [1] * 3


def test_another_thread_can_use_the_gpu():
    model, x, found = small_model().cuda().eval(), ad.ones(1, 2, 4, 4, device="cuda"), []
    expected = model(x).tolist()
    thread = threading.Thread(target=lambda: found.append(model(x).tolist()))
    thread.start()
    thread.join()
    assert found == [expected]


def test_a_total_on_the_cpu_stays_there():
    x, total, product = ad.ones(3, device="cuda", requires_grad=True), ad.zeros(()), ad.tensor(2.0)
    total += x.sum()
    product *= x.sum()
    (total + product).backward()
    assert total.is_cpu and product.is_cpu and (total.item(), product.item()) == (3, 6)
    assert x.grad.is_cuda and x.grad.tolist() == [3] * 3


@pytest.mark.parametrize("key", [[True, False, True], [0, 2]], ids=["mask", "index"])
@pytest.mark.parametrize("value", [lambda: 5, lambda: ad.tensor(5.0).cuda(), lambda: ad.full((2,), 5.0)])
def test_a_write_takes_its_key_from_the_cpu_but_not_the_other_way(key, value):
    for device in ("cuda", "cpu"):
        x = ad.zeros(3, device=device)
        x[ad.tensor(key)] = value()
        assert x.device.type == device and x.tolist() == [5, 0, 5]
    with pytest.raises(RuntimeError, match="one device"):
        x[ad.tensor(key, device="cuda")] = value()


@pytest.mark.parametrize("compiled", [False, True])
def test_one_optimizer_serves_both_devices(compiled):
    found = []
    for devices in (("cpu", "cuda", "cpu"), ("cpu",) * 3):
        parameters = [ad.arange(3.0, device=device).add(at).requires_grad_() for at, device in enumerate(devices)]
        optimizer = optim.Adam(parameters, 0.1)

        def step(parameters=parameters, optimizer=optimizer):
            optimizer.zero_grad()
            sum(x.sin().sum().cpu() for x in parameters).backward()
            optimizer.step()

        step = ad.compile(step, fullgraph=True) if compiled and "cuda" in devices else step
        for _ in range(3):
            step()
        assert tuple(x.device.type for x in parameters) == devices
        found.append([x.tolist() for x in parameters])
    np.testing.assert_allclose(*found, rtol=1e-5)


def test_bfloat16_is_refused():
    model = nn.Linear(2, 2).cuda()
    makers = [ad.ones(2).bfloat16().cuda, ad.ones(2).cuda().bfloat16, model.bfloat16]
    for make in (*makers, lambda: ad.zeros(2, dtype=ad.bfloat16, device="cuda")):
        with pytest.raises(TypeError, match="bfloat16 is not supported on the GPU"):
            make()
    assert model(ad.ones(2).cuda()).dtype == ad.float32


def test_bfloat16_values_reach_it_in_another_dtype():
    """As when weights that were published in bfloat16 are loaded into a model there."""
    values, model = ad.tensor([[1.5, -3], [2**-9, 7]], ad.bfloat16, requires_grad=True), nn.Linear(2, 2, False).cuda()
    model.load_state_dict({"weight": values.detach()})
    written = ad.zeros(2, 2, device="cuda")
    written[0], written[ad.tensor([1])] = values[0], values[1:]
    for moved in model.weight, written, values.to("cuda", ad.float16), ad.zeros(2, 2, device="cuda").copy_(values):
        assert moved.is_cuda and moved.tolist() == values.tolist()
        moved.sum().backward()
    assert values.grad.dtype == ad.bfloat16 and values.grad.tolist() == [[3, 3]] * 2


def test_float16_scores_keep_their_range():
    x, mask = ad.full((1, 2, 4), 256.0).half().cuda(), ad.full((2, 2), -1e9).cuda()
    assert ad.baddbmm(x[..., :2], x, x.mT, alpha=2**-10).tolist() == [[[512, 512]] * 2]
    assert F.scaled_dot_product_attention(x, x, x, mask).tolist() == x.tolist()


def test_float16_trains_as_on_the_cpu():
    model, x = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3), nn.GELU()).half(), ad.randn(5, 4).half()
    results = []
    for device in ("cpu", "cuda"):
        moved = copy.deepcopy(model).to(device)
        optimizer = optim.Adam(moved.parameters(), lr=0.01)
        (loss := F.cross_entropy(moved(x.to(device)) * 0.1, ad.arange(5, device=device) % 3)).backward()
        norm = nn.utils.clip_grad_norm_(moved.parameters(), 0.01)
        optimizer.step()
        results.append([y.detach().cpu() for y in (loss, norm, *moved.parameters())])
    ad.testing.assert_close(*results, rtol=4e-3, atol=1e-4)
