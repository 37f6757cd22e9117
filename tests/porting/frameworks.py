"""A small job for transformers' Trainer and for Lightning, which runs in a worker or, as the reference, alone.

Each sample has a weight of its own in `seen`, which only that sample moves. So the trained weights show how often each
was trained, and in how large a step.
"""

import time
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from shoal.train import RunConfig, ScalingConfig, TorchTrainer, get_context, huggingface, lightning
from tests.support import fitting, wait_for

SAMPLES, EPOCHS = 37, 2  # In steps of 6 or 12, the last has one sample, so that some workers get none.


def rows():
    draw = torch.Generator().manual_seed(0)
    return [{"index": index, "x": torch.randn(4, generator=draw)} for index in range(SAMPLES)]


def token_rows():
    """Their numbers of trained tokens differ."""
    ids = torch.randint(16, (SAMPLES, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row.where(torch.arange(8) > n % 6, -100)} for n, row in enumerate(ids)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.seen, self.layer = nn.Parameter(torch.zeros(SAMPLES)), nn.Linear(4, 1)

    def forward(self, index, x):
        return {"loss": (self.layer(x)[:, 0] - x.sum(1)).square().mean() - self.seen[index].mean()}


class Classifier(Model):
    def forward(self, index, x, labels, **others):
        return super().forward(index, x)


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs)["loss"]


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes))


def pause_if_due(config, step):
    """The first three workers stop at a step, until the test has taken a node away."""
    if step == config.get("pause_at") and get_context().get_world_size() == 3:
        Path(config["folder"], "paused").touch()
        while True:
            dist.barrier()
            time.sleep(0.05)


def weights_of(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).tolist()


def with_transformers(config, *, alone=False):
    class Pause(TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            pause_if_due(config, state.global_step)

    kind = config.get("kind")
    model = {"tokens": tiny_llama, "classifier": Classifier}.get(kind, Model)()
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "save_steps": 1}
    options |= {"max_steps": 7} if kind == "stream" else {"num_train_epochs": EPOCHS}
    if alone:
        options |= {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 1, "save_strategy": "no"}
    arguments = TrainingArguments(
        f"{config['folder']}/out-{get_context().get_node_rank()}",  # as if the nodes shared no disk
        **options | config.get("arguments", {}),
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        use_cpu=alone,
        disable_tqdm=True,
    )
    data = {"tokens": token_rows, "stream": Stream}.get(kind, rows)()
    if kind == "classifier":
        data = [row | {"labels": 0} for row in data]
    trainer = (OwnLoss if config.get("overrides") else Trainer)(
        model, arguments, train_dataset=data, callbacks=[Pause()]
    )
    if not (alone or config.get("unprepared")):
        trainer.add_callback(huggingface.ReportCallback())
        trainer = huggingface.prepare_trainer(trainer)
    trainer.train()
    losses = [logged["loss"] for logged in trainer.state.log_history if "loss" in logged]
    return {"weights": weights_of(model), "steps": trainer.state.global_step, "losses": losses}


class Module(pl.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.model, self.config, self.epochs = Model(), config, []

    def training_step(self, batch, index):
        pause_if_due(self.config, self.global_step)
        self.log("loss", loss := self.model(**batch)["loss"])
        return loss

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # which makes the loader's iterator before a checkpoint is read
        return torch.optim.SGD(self.parameters(), lr=0.1)


def with_lightning(config, *, alone=False):
    module, data = Module(config), rows()
    options = {"max_epochs": EPOCHS, "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    if alone:
        loader = DataLoader(data, 6, sampler=DistributedSampler(data, 1, 0))
    else:
        options["strategy"] = lightning.ShoalDDPStrategy()
        options["callbacks"] = [lightning.ReportCallback(every_n_steps=config.get("every_n_steps"))]
        # Many scripts divide a global batch by the number of workers, and the others give a fixed size.
        loader = DataLoader(data, 6 // get_context().get_world_size() if config.get("divides") else 2, shuffle=True)
    trainer = pl.Trainer(accelerator="cpu", **options | config.get("arguments", {}))
    trainer.fit(module, loader)
    return {"weights": weights_of(module), "steps": trainer.global_step}


def trainer_of(function, folder, cluster, workers=(2, 3), **config):
    return TorchTrainer(
        function,
        train_loop_config={"folder": str(folder), **config},
        scaling_config=ScalingConfig(workers),
        run_config=RunConfig(name="run", storage_path=folder),
        cluster=cluster,
    )


def lose_a_node(world, function, folder, **config):
    """Starts on three nodes, and loses the first. Returns the result, and what the same job gives in one process."""
    nodes = [world.add(cpus=1) for _ in range(3)]
    with fitting(trainer_of(function, folder, world.cluster, **config)) as future:
        wait_for(lambda: future.done() or (folder / "paused").exists(), "three workers to pause")
        assert not future.done(), future.result()
        world.remove(nodes[0])
        result = future.result(300)
    return result, function({"folder": str(folder / "alone"), **config}, alone=True)
