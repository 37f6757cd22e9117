"""Programs for Ray Train. Ray keeps a report's metrics only if it has a checkpoint, so most return their answer."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import ray.data as ray_data
import torch
import torch.distributed as dist
from ray import train
from ray.train import Checkpoint, CheckpointConfig, DataConfig, FailureConfig, Result, RunConfig, ScalingConfig
from ray.train import TrainingFailedError as Failed
from ray.train.torch import TorchConfig, TorchTrainer, enable_reproducibility, get_device
from ray.train.torch import prepare_data_loader as prepare_loader
from ray.train.torch import prepare_model as prepare
from torch.utils.data import DataLoader, TensorDataset


def fit(function, folder, workers=2, run=None, **options):
    config = RunConfig(**{"name": "run", "storage_path": folder, **(run or {})})
    return TorchTrainer(function, scaling_config=ScalingConfig(num_workers=workers), run_config=config, **options).fit()


def rank():
    return train.get_context().get_world_rank()


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def save(metrics, files=None, **options):
    """Reports with a checkpoint. By default rank 0 alone gives one, which holds the metrics."""
    files = files or ({"state.json": metrics} if rank() == 0 else {})
    with tempfile.TemporaryDirectory() as folder:
        for name, value in files.items():
            Path(folder, name).write_text(json.dumps(value))
        train.report(metrics, checkpoint=Checkpoint.from_directory(folder) if files else None, **options)


def load(checkpoint, name="state.json"):
    with checkpoint.as_directory() as folder:
        return json.loads(Path(folder, name).read_text())


def rounded(model):
    return [round(value, 4) for parameter in model.parameters() for value in parameter.flatten().tolist()]


def regression(samples=32):
    inputs = torch.randn(samples, 3, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True))


def program_ranks(folder):
    def function():
        context = train.get_context()
        ranks = [context.get_world_rank(), context.get_world_size(), context.get_local_rank(), context.get_node_rank()]
        variables = [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
        return everyones([*ranks, *variables, context.get_experiment_name(), str(get_device())])

    return fit(function, folder).return_value


def program_config(folder):
    return fit(lambda config: config["a"] * 2, folder, 1, train_loop_config={"a": [1, "b"]}).return_value


def program_ddp(folder):
    def function():
        torch.manual_seed(rank())
        model = prepare(torch.nn.Linear(3, 1))
        loader = prepare_loader(DataLoader(regression(), batch_size=4, shuffle=True))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for epoch in range(2):
            loader.sampler.set_epoch(epoch)
            for x, y in loader:
                optimizer.zero_grad()
                (model(x) - y).square().mean().backward()
                optimizer.step()
        return everyones(rounded(model.module))

    return fit(function, folder).return_value


def program_ddp_options(folder):
    def function():
        wrapped = prepare(torch.nn.Linear(1, 1), parallel_strategy_kwargs={"find_unused_parameters": True})
        return wrapped.find_unused_parameters, type(prepare(torch.nn.Linear(1, 1), parallel_strategy=None)).__name__

    return fit(function, folder).return_value


def program_uneven_loader(folder):
    def function():
        divided = prepare_loader(DataLoader(range(7), batch_size=3))
        whole = prepare_loader(DataLoader(range(7), batch_size=3, drop_last=True), add_dist_sampler=False)
        return everyones([len(divided), *([batch.tolist() for batch in loader] for loader in (divided, whole))])

    return fit(function, folder).return_value


def program_one_worker_shuffles(folder):
    def function():
        enable_reproducibility(7)
        loader = prepare_loader(DataLoader(range(8), batch_size=8, shuffle=True))
        return [batch.tolist() for _ in range(3) for batch in loader], np.random.randint(1000)

    return fit(function, folder, 1).return_value


def program_torch_config(folder):
    def function():
        dist.all_reduce(total := torch.tensor(rank() + 1))
        return dist.get_backend(), total.item(), len(set(everyones(os.environ["MASTER_PORT"])))

    return fit(function, folder, torch_config=TorchConfig(backend="gloo", timeout_s=120)).return_value


def program_history(folder):
    def function():
        for epoch in range(3):
            save({"epoch": epoch, "loss": 1 / (1 + epoch + rank())})

    result = fit(function, folder)
    stored = Result.from_path(result.path)
    losses = result.metrics_dataframe["loss"].tolist()
    return result.metrics, losses, load(result.checkpoint), result.error, stored.metrics, Path(result.path).name


def program_best_checkpoints(folder):
    def function():
        for epoch, loss in enumerate([3, 1, 2, 4]):
            save({"epoch": epoch, "loss": loss})

    keep = CheckpointConfig(num_to_keep=2, checkpoint_score_attribute="loss", checkpoint_score_order="min")
    result = fit(function, folder, 1, {"checkpoint_config": keep})
    return [metrics for _, metrics in result.best_checkpoints], load(result.get_best_checkpoint("loss", "min"))


def program_sharded_checkpoint(folder):
    result = fit(lambda: save({}, {f"shard-{rank()}.json": rank()}, checkpoint_dir_name="final"), folder)
    return Path(result.checkpoint.path).name, [load(result.checkpoint, f"shard-{n}.json") for n in range(2)]


def program_checkpoint_metadata(folder):
    def function():
        with tempfile.TemporaryDirectory() as own:
            checkpoint = Checkpoint.from_directory(own)
            checkpoint.set_metadata({"classes": ["a", "b"]})
            train.report({}, checkpoint=checkpoint)

    return fit(function, folder, 1).checkpoint.get_metadata()


def program_retry(folder):
    def function():
        first = load(checkpoint)["epoch"] + 1 if (checkpoint := train.get_checkpoint()) else 0
        for epoch in range(first, 3):
            if (epoch, first, rank()) == (2, 0, 1):
                raise RuntimeError("once")
            dist.barrier()
            save({"epoch": epoch, "first": first})
            dist.barrier()

    return fit(function, folder, run={"failure_config": FailureConfig(max_failures=1)}).metrics


def program_resume_by_name(folder):
    def function():
        save({"runs": load(checkpoint)["runs"] + 1 if (checkpoint := train.get_checkpoint()) else 1})

    return [fit(function, folder, 1).metrics for _ in range(2)]


def program_failure(folder):
    class Watch(train.UserCallback):
        def after_exception(self, run_context, worker_exceptions):
            told = {rank: "by zero" in str(error) for rank, error in worker_exceptions.items()}
            Path(folder, "told").write_text(json.dumps(told))

    try:
        fit(lambda: 1 / (1 - rank()), folder, run={"callbacks": [Watch()]})
    except Failed as error:
        return "division by zero" in str(error), json.loads(Path(folder, "told").read_text())


def program_user_callback(folder):
    class Watch(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            with Path(folder, "told").open("a") as file:
                seen = [run_context.get_run_config().name, metrics, checkpoint and load(checkpoint)]
                print(json.dumps(seen), file=file)

    def function():
        train.report({"rank": rank()})
        save({"saved_by": rank()})

    fit(function, folder, run={"callbacks": [Watch()]})
    return Path(folder, "told").read_text().splitlines()


def program_accelerate(folder):
    def function():
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(DataLoader(range(10), batch_size=2))
        return accelerator.num_processes, [accelerator.gather_for_metrics(batch).tolist() for batch in loader]

    return fit(function, folder).return_value


def program_transformers(folder):
    def function():
        from ray.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer
        from transformers import Trainer, TrainingArguments

        class Model(torch.nn.Linear):
            def forward(self, x, labels):
                return {"loss": (super().forward(x) - labels).square().mean()}

        torch.manual_seed(0)
        rows, model = [{"x": x, "labels": y} for x, y in regression()], Model(3, 1)
        every_epoch = {"save_strategy": "epoch", "eval_strategy": "epoch", "logging_strategy": "epoch"}
        sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
        arguments = TrainingArguments(f"{folder}/out", **every_epoch, **sizes, learning_rate=0.1, use_cpu=True)
        trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[RayTrainReportCallback()])
        prepare_trainer(trainer).train()
        return rounded(model)

    result = fit(function, folder)
    metrics = {name: round(result.metrics[name], 3) for name in ("loss", "eval_loss", "epoch", "step")}
    return result.return_value, metrics, load(result.checkpoint, "checkpoint/trainer_state.json")["global_step"]


def program_lightning(folder):
    def function():
        import lightning.pytorch as pl
        from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, RayTrainReportCallback, prepare_trainer

        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(3, 1)

            def training_step(self, batch, index):
                self.log("loss", loss := (self.layer(batch[0]) - batch[1]).square().mean())
                return loss

            def validation_step(self, batch, index):
                self.log("val_loss", (self.layer(batch[0]) - batch[1]).square().mean(), sync_dist=True)

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), lr=0.1)

        pl.seed_everything(3)
        trainer = pl.Trainer(
            max_epochs=2,
            devices="auto",
            strategy=RayDDPStrategy(),
            plugins=[RayLightningEnvironment()],
            callbacks=[RayTrainReportCallback()],
            enable_checkpointing=False,
            logger=False,
        )
        module, data = Module(), regression()
        prepare_trainer(trainer).fit(module, DataLoader(data, 4, shuffle=True), DataLoader(data, 8))
        return rounded(module)

    result = fit(function, folder)
    with result.checkpoint.as_directory() as stored:
        steps = torch.load(f"{stored}/checkpoint.ckpt")["global_step"]
    return result.return_value, {name: round(value, 3) for name, value in sorted(result.metrics.items())}, steps


def program_worker_environment(folder):
    run = {"worker_runtime_env": {"env_vars": {"COLOUR": "red"}}}
    return fit(lambda: os.environ["COLOUR"], folder, 1, run).return_value


def program_split_dataset(folder):
    def function():
        shard = train.get_dataset_shard("train")
        epochs = [everyones([row["id"] for row in shard.iter_rows()]) for _ in range(2)]
        return [([len(rows) for rows in epoch], sorted(epoch[0] + epoch[1])) for epoch in epochs]

    return fit(function, folder, datasets={"train": ray_data.range(12)}).return_value


def program_torch_batches(folder):
    def function():
        batches = train.get_dataset_shard("train").iter_torch_batches(batch_size=4, dtypes=torch.float16)
        return [{name: [*value.shape, str(value.dtype)] for name, value in batch.items()} for batch in batches]

    rows = ray_data.from_items([{"x": np.ones((2, 2)) * n, "y": n} for n in range(10)])
    return fit(function, folder, 1, datasets={"train": rows}).return_value


def program_whole_dataset(folder):
    def function():
        options = {"batch_size": 5, "batch_format": "pandas", "local_shuffle_buffer_size": 8}
        shards = [train.get_dataset_shard(name) for name in ("train", "test")]
        return everyones([[len(frame) for frame in shard.iter_batches(**options)] for shard in shards])

    datasets = {"train": ray_data.range(12), "test": ray_data.range(7)}
    return fit(function, folder, datasets=datasets, dataset_config=DataConfig(datasets_to_split=["train"])).return_value
