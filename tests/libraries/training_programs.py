"""Programs for Lightning and Accelerate, which run on either library. Usage: training_programs.py FOLDER NAME [ARG]"""

# ruff: noqa: E402
import os
import pickle
import sys
from pathlib import Path
from types import ModuleType

# Lightning loads torchvision, whose compiled ops need another build of PyTorch.
sys.modules.setdefault("torchvision._meta_registrations", ModuleType("_meta_registrations"))

import lightning as L
import numpy as np
import torch
import torchmetrics
from lightning.pytorch import callbacks, loggers
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.libraries.harness import plain

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "enable_checkpointing": False}


def draw(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, dtype=np.float32))


def loader(seed=0, items=45):
    x = draw(seed, items, 1, 6, 6)
    return DataLoader(TensorDataset(x, x.flatten(1)[:, :3].argmax(1)), batch_size=8)


def network(width=4):
    layers = (
        nn.Conv2d(1, width, 3, bias=False),
        nn.BatchNorm2d(width),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(16 * width, 3),
    )
    model = nn.Sequential(*layers)
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            parameter.copy_(draw(seed, *parameter.shape) / 3)
    return model


class Classifier(L.LightningModule):
    def __init__(self, width=4, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.accuracy = network(width), torchmetrics.Accuracy("multiclass", num_classes=3)
        self.example_input_array = torch.zeros(2, 1, 6, 6)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        self.log(
            "loss", loss := F.cross_entropy(self(batch[0]), batch[1]), prog_bar=True, on_epoch=True, sync_dist=True
        )
        return loss

    def validation_step(self, batch):
        self.accuracy(logits := self(batch[0]), batch[1])
        self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "accuracy": self.accuracy}, sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


def lightning_defaults(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model, trainer = Classifier(), L.Trainer(max_epochs=2, default_root_dir=folder)
    trainer.fit(model, loader(), loader(1))
    scores = trainer.validate(model, loader(1)), trainer.test(dataloaders=loader(2), ckpt_path="best")
    again = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    logged = [(x.step, x.value) for x in EventAccumulator(trainer.log_dir).Reload().Scalars("val_loss")]
    return scores, trainer.predict(model, loader(2)), again.state_dict(), dict(again.hparams), logged


def lightning_resumption(folder):
    def fit(epochs, **options):
        saving = callbacks.ModelCheckpoint(folder, monitor="val_loss", save_last=True)
        others = callbacks.EarlyStopping("val_loss", patience=9), callbacks.LearningRateMonitor(log_momentum=True)
        settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "logger": loggers.CSVLogger(folder)}
        settings |= {"deterministic": True, "profiler": "pytorch" if epochs == 2 else None}
        trainer = L.Trainer(max_epochs=epochs, callbacks=[saving, *others], default_root_dir=folder, **settings)
        trainer.fit(model := Classifier(), loader(), loader(1), **options)
        return model.state_dict(), trainer.global_step, saving.best_model_score

    fit(2)
    resumed, unbroken = fit(4, ckpt_path=f"{folder}/last.ckpt"), fit(4)
    torch.use_deterministic_algorithms(False)
    assert all(torch.equal(value, unbroken[0][key]) for key, value in resumed[0].items())
    averaging = callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=1)
    L.Trainer(max_epochs=4, callbacks=averaging, **QUIET).fit(averaged := Classifier(), loader())
    return resumed, averaged.state_dict()


def lightning_bfloat16(folder):
    trainer = L.Trainer(max_epochs=1, precision="bf16-mixed", **QUIET)
    trainer.fit(model := Classifier(), loader())
    predictions = torch.cat(trainer.predict(model, loader(2)))
    return model.state_dict(), predictions, str(predictions.dtype)


class Adversaries(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.maker, self.critic = False, network(), nn.Linear(3, 1)
        self.critic.load_state_dict({"weight": draw(0, 1, 3), "bias": draw(1, 1)})

    def training_step(self, batch):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(F.softplus(sign * self.critic(self.maker(batch[0]))).mean())
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.05) for part in (self.maker, self.critic)]


def lightning_gan(folder, **options):
    L.Trainer(max_epochs=1, **QUIET, **options).fit(model := Adversaries(), loader())
    return model.state_dict()


class Unshuffled(Classifier):
    def train_dataloader(self):
        # Lightning's own sampler would shuffle, which the two libraries do in other orders.
        return DataLoader(data := loader().dataset, 8, sampler=DistributedSampler(data, shuffle=False))


def lightning_ranks(folder, strategy):
    ranks = {"accelerator": "cpu", "devices": 2, "strategy": strategy}
    trainer = L.Trainer(max_epochs=3, default_root_dir=folder, **ranks)
    trainer.fit(model := Unshuffled(), val_dataloaders=loader(1))
    scores = dict(trainer.callback_metrics), trainer.test(model, loader(2))
    saved = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
    return dict(model.named_parameters()), scores, list(saved)


def fabric(folder, devices=1):
    fabric = L.Fabric(accelerator="cpu", devices=int(devices))
    fabric.launch()
    with fabric.init_module():
        model = network()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.01))
    for step, (x, y) in enumerate(fabric.setup_dataloaders(loader())):
        with fabric.no_backward_sync(model, enabled=step % 2 == 0):
            fabric.backward(loss := F.cross_entropy(model(x), y))
        if step % 2:
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
    fabric.save(f"{folder}/fabric.ckpt", {"model": model, "optimizer": optimizer, "step": step})
    rest = fabric.load(f"{folder}/fabric.ckpt", {"model": (again := network())})
    return again.state_dict(), rest["step"], fabric.all_reduce(loss.detach()), fabric.all_gather(y)


def accelerate(folder):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, log_with="tensorboard", project_dir=folder)
    accelerator.init_trackers("run", {"lr": 0.01})
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    model, optimizer, batches, schedule = accelerator.prepare(model, optimizer, loader(), schedule)
    for x, y in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss := F.cross_entropy(model(x), y))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        accelerator.log({"loss": loss.item()})
    accelerator.save_state(f"{folder}/state")
    accelerator.wait_for_everyone()
    accelerator.load_state(f"{folder}/state")
    with torch.no_grad():
        logits = torch.cat([accelerator.gather_for_metrics(model.eval()(x)) for x, _ in batches])
    result = (
        accelerator.unwrap_model(model).state_dict(),
        logits,
        accelerator.reduce(loss.detach()),
        accelerator.num_processes,
    )
    accelerator.end_training()
    return result


if __name__ == "__main__":
    result = plain(globals()[sys.argv[2]](sys.argv[1], *sys.argv[3:]))
    if os.environ.get("LOCAL_RANK", "0") == "0":
        Path(sys.argv[1], "result.pickle").write_bytes(pickle.dumps(result))
