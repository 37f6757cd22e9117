"""A mixture of experts' balancing loss, against transformers' own loss on the step's rows as one padded batch."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from shoal._lm.loss import TargetLoss
from shoal.errors import ConfigError
from shoal.train import ElasticLoop
from tests.engine import reference, sources, support
from tests.engine.models import tiny_model
from tests.engine.support import assert_close, build, on_workers

ASKS = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
BATCH = reference.make_batch(0)


def own_loss(model, batch=BATCH):
    """It leaves the gradients on the model."""
    ids, masks = (pad_sequence(list(batch[name]), batch_first=True) for name in ("input_ids", "loss_mask"))
    real = pad_sequence([torch.ones_like(row) for row in batch["input_ids"]], batch_first=True)
    model.zero_grad()
    output = model(input_ids=ids, attention_mask=real, labels=ids.where(masks > 0, -100), output_router_logits=True)
    output.loss.backward()
    assert output.aux_loss > 1
    return output.loss.item()


@pytest.mark.parametrize("micro_batch_size", [1, 3, 7])
@pytest.mark.parametrize("name", ["gpt_oss", "qwen2_moe", "qwen3_vl_moe"])
def test_a_step_has_transformers_loss_and_gradient_however_it_is_cut(name, micro_batch_size, tmp_path):
    source = sources.save_source(tmp_path, name, torch.float32, **ASKS)
    model, plain = sources.load(source), sources.load(source)
    if micro_batch_size == 3:
        model.activation_checkpointing_enable({"use_reentrant": False})
    rows = [(ids.numpy(), mask.numpy() > 0) for ids, mask in zip(BATCH["input_ids"], BATCH["loss_mask"], strict=True)]
    loss, optimizer = TargetLoss(model.train()), torch.optim.SGD(model.parameters(), lr=1.0)
    options = {"global_batch_size": 7, "micro_batch_size": micro_batch_size, "shuffle": False, "eval_dataset": rows}

    (step,) = ElasticLoop(model, optimizer, rows, loss.balanced(loss), collate_fn=loss.collate, steps=1, **options)

    assert step.initial_eval_loss == pytest.approx(reference.backward(plain, BATCH), rel=1e-5)
    assert step.loss == pytest.approx(own_loss(plain), rel=1e-5)
    torch.optim.SGD(plain.parameters(), lr=1.0).step()
    assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("allocation", ["fsdp:d1", "fsdp:d2", "fsdp:t2"])
def test_the_fsdp_engine_has_them_too(saved, allocation):
    folder = saved("mixtral", **ASKS)

    def compute():
        engine = build(folder, allocation, activation_checkpointing=allocation == "fsdp:d2")
        found = support.gradients(engine, BATCH)
        custom = engine.compute_gradients(support.own_rows(engine, BATCH), reference.policy_loss)["loss"]
        engine.discard_gradients()
        assert engine.train_batch({"input_ids": []})["skipped"]
        return engine.train_batch(support.own_rows(engine, BATCH))["loss"], custom, found

    loss, custom, found = on_workers(allocation, compute)[0]
    model = reference.load(folder)
    plain, policy = reference.backward(model, BATCH), reference.backward(model, BATCH, reference.policy_loss)
    assert loss == pytest.approx(own_loss(model), rel=1e-5)
    assert custom == pytest.approx(policy + loss - plain, rel=1e-5)
    assert_close(found, reference.gradients(model))


@pytest.mark.parametrize("settings", [{"router_aux_loss_coef": 1.0}, {**ASKS, "router_aux_loss_coef": 0.0}])
def test_a_config_that_does_not_ask_gets_none(settings):
    loss = TargetLoss(tiny_model("mixtral", **settings))
    assert loss.balanced(loss) is loss and len(loss.collate([(np.arange(5), np.arange(5) == 2)]).input_ids) == 2


def test_a_family_or_an_engine_that_cannot_refuses(saved):
    with pytest.raises(ConfigError, match=r"asks for a balancing loss.*output_router_logits to false"):
        TargetLoss(tiny_model("llama4_text", **ASKS))
    with pytest.raises(ConfigError, match=r"this is a mixtral model\. Use the FSDP engine"):
        build(saved("mixtral", **ASKS), "megatron")
