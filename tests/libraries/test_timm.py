"""timm: a small model of each family, published weights, and its tools for training."""

import pytest

from tests.libraries.harness import compare, randint, randn, same_weights, shared

large = pytest.mark.large
# These take images of any size.
ANY_SIZE = """convmixer_1024_20_ks9_p14 convnext_atto convnextv2_atto cpubone_nano cs3darknet_focus_s cspnext_tiny
    davit_tiny densenetblur121d dla46x_c dpn48b edgenext_xx_small efficientvit_b0 emo2_1m ese_vovnet19b_slim_dw
    fasternet_t0 fastvit_t8 focalnet_tiny_srf ghostnetv2_100 hardcorenas_a hgnetv2_b0 hrnet_w18_small iformer_t
    inception_next_atto lcnetv2_small legacy_seresnet18 lowformer_b0 mixnet_s mobilenetv4_conv_small mobileone_s0
    mobilevit_xxs mobilevitv2_050 nextvit_small poolformerv2_s12 pvt_v2_b0 rdnet_tiny regnety_002 repghostnet_050
    repvit_m0_9 res2net50_48w_2s resnest14d resnetv2_18 rexnet_100 selecsls42 shvit_s1 skresnet18 starnet_s050
    swiftformer_xs test_byobnet test_efficientnet_evos test_efficientnet_gn test_mambaout test_nfnet
    tf_efficientnet_cc_b0_4e tf_mobilenetv3_small_minimal_100 tinynext_t tresnet_m twins_svt_small xcit_nano_12_p16_224
    sequencer2d_s tiny_vit_5m_224"""
# These are built for one size, here the smallest that suits them.
FIXED_SIZE = """cait_xxs24_224 coat_lite_tiny coatnet_pico_rw_224 convit_tiny deit_tiny_distilled_patch16_224
    efficientformerv2_s0 eva02_tiny_patch14_224 gcvit_xxtiny gmlp_ti16_224 hiera_tiny_224 levit_128s maxvit_pico_rw_256
    mvitv2_tiny nest_tiny pit_ti_224 swin_tiny_patch4_window7_224 swinv2_cr_tiny_224 swinv2_tiny_window8_256
    test_vit3 test_vit_relpos visformer_tiny vit_tiny_r_s16_p8_224 volo_d1_224 efficientvit_m0"""
SHALLOW = {"depth": 1, "img_size": 64}
MODELS = dict.fromkeys(ANY_SIZE.split(), (64, {})) | dict.fromkeys(FIXED_SIZE.split(), (64, {"img_size": 64}))
MODELS |= dict.fromkeys(["beit_base_patch16_224", "samvit_base_patch16_224", "tnt_s_patch16_224"], (64, SHALLOW))
MODELS |= dict.fromkeys(["gemma4_vit_167m", "qwen3_vit_88m"], (96, {"depth": 1}))
MODELS |= dict.fromkeys(["inception_v3", "legacy_xception", "xception41", "vgg11_bn"], (96, {}))
MODELS |= dict.fromkeys(["inception_v4", "inception_resnet_v2", "nasnetalarge", "pnasnet5large"], (96, {}))
MODELS |= dict.fromkeys(["eca_botnext26ts_256", "halonet26t", "lambda_resnet26t", "bat_resnext26ts"], (256, {}))
MODELS |= dict.fromkeys(["efficientformer_l1", "efficientvim_m1", "sam2_hiera_tiny", "vitamin_small_224"], (224, {}))
MODELS |= {"crossvit_9_240": (240, {}), "csatv2": (128, {}), "mobilenetv5_base": (64, {})}
MODELS |= {"deepseek_vit_412m": (84, {"depth": 1})}
MODELS |= {"naflexvit_base_patch16_gap": (64, {"depth": 1}), "test_resnet": (64, {})}
QUICK = ["test_resnet", "test_vit3"]


def built(name, **options):
    """A model in which no branch is hidden by a scale that starts at zero."""
    import timm
    import torch

    model = timm.create_model(name, num_classes=10, **options)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.abs().max() < 1e-3:
                parameter.normal_(std=0.1)
    return same_weights(model)


def forward_and_backward(name):
    import torch

    size, options = MODELS[name]
    dtype = torch.float64 if name == "vgg11_bn" else torch.float32  # where rounding decides near ties in max pooling
    model = built(name, **options).eval().to(dtype)
    # With one image, PyTorch's own gradients of two of these disagree with finite differences.
    logits = model(randn(2, 3, size, size).to(dtype))
    (logits * randn(*logits.shape)).sum().backward()
    return logits, torch.stack([p.grad.norm() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in QUICK else large) for name in MODELS])
def test_each_family(name):
    compare(forward_and_backward, name, needs="timm", tolerance=1e-3)


def published(name):
    import timm
    import torch
    from PIL import Image
    from skimage import data

    model = timm.create_model(name, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    batch = timm.data.create_transform(**config)(Image.fromarray(data.chelsea()))[None]
    features = timm.create_model(name, pretrained=True, features_only=True, in_chans=1, out_indices=(1, 4)).eval()
    with torch.inference_mode():
        logits = model(batch)
        return config, batch, logits, logits.softmax(1).topk(5).indices, features(batch[:, :1])


@large
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k", "efficientnet_b0.ra_in1k"])
def test_published_weights(name):
    compare(published, name, needs="timm skimage")


def trained(folder):
    """The parts of timm's training script: mixed labels, layer-wise decay, clipping, a schedule, averaging, saving."""
    import numpy as np
    import timm.optim
    import timm.scheduler
    import torch
    from timm import utils
    from timm.loss import SoftTargetCrossEntropy

    np.random.seed(0)
    model = built("test_resnet")
    optimizer = timm.optim.create_optimizer_v2(model, "sgd", lr=0.05, weight_decay=0.01, layer_decay=0.8)
    scheduler, _ = timm.scheduler.create_scheduler_v2(optimizer, "cosine", num_epochs=4, warmup_epochs=1)
    averages = [kind(model, decay=0.7) for kind in (utils.ModelEma, utils.ModelEmaV2, utils.ModelEmaV3)]
    mix, losses = timm.data.Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=10), []
    for epoch in range(4):
        scheduler.step(epoch)
        images, targets = mix(randn(4, 3, 64, 64), labels := randint(10, 4))
        optimizer.zero_grad()
        (loss := SoftTargetCrossEntropy()(logits := model(images), targets)).backward()
        utils.dispatch_clip_grad(model.parameters(), 0.05, mode="agc")
        optimizer.step()
        losses.append([loss.item(), utils.accuracy(logits, labels, (1, 5))])
        for average in averages:
            average.update(model)
    saver = utils.CheckpointSaver(model, optimizer, model_ema=averages[2], checkpoint_dir=folder, max_history=1)
    saver.save_checkpoint(3, metric=1.0)
    resumed = timm.create_model("test_resnet", num_classes=10, checkpoint_path=f"{folder}/last.pth.tar")
    with torch.no_grad():
        networks = model, resumed, averages[0].ema, averages[1].module, averages[2].module
        return (
            losses,
            [network.eval()(images) for network in networks],
            timm.models.resume_checkpoint(model, f"{folder}/last.pth.tar", optimizer),
        )


@large
def test_training_tools(tmp_path):
    compare(trained, str(tmp_path), needs="timm", tolerance=1e-3)


def optimized():
    import timm.optim
    import torch

    results = {}
    # Kron draws random numbers, and the variants of Muon work in bfloat16.
    for name in shared(lambda: timm.optim.list_optimizers(exclude_filters=["bnb*", "fused*", "*kron*", "*muon*"])):
        model = same_weights(torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), torch.nn.Flatten(), torch.nn.Linear(4, 3)))
        if name != "adahessian":  # so does this
            optimizer = timm.optim.create_optimizer_v2(model, name, lr=0.01, weight_decay=0.1)
            for _ in range(3):
                optimizer.zero_grad()
                model(randn(4, 2, 3, 3)).square().mean().backward()
                optimizer.step()
            results[name] = list(model.parameters())
    return results


@large
def test_optimizers():
    compare(optimized, needs="timm")


def loaded_batches(folder):
    import random

    import numpy as np
    import timm.data
    import torch
    from PIL import Image

    for label in "ab":
        (folder / label).mkdir(exist_ok=True)
        for number, pixels in enumerate(randint(256, 2, 40, 50, 3).numpy()):
            Image.fromarray(pixels.astype(np.uint8)).save(folder / label / f"{number}.png")
    dataset, cpu = timm.data.create_dataset("", str(folder)), torch.device("cpu")
    batches = list(timm.data.create_loader(dataset, (3, 32, 32), 4, num_workers=1, device=cpu))
    random.seed(0)
    np.random.seed(0)
    augment = timm.data.create_transform(32, is_training=True, hflip=0, auto_augment="rand-m9", interpolation="random")
    loader = timm.data.create_loader(
        dataset, (3, 32, 32), 2, is_training=True, re_prob=1.0, re_mode="pixel", device=cpu
    )
    return batches, augment(Image.open(folder / "a/0.png")), [tuple(images.shape) for images, _ in loader]


@large
def test_data(tmp_path):
    compare(loaded_batches, tmp_path, needs="timm")
