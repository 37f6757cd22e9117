"""Which cards a cluster's workers may get, and the dtype that follows from them."""

import logging
import subprocess
import sys

import pytest
import torch

from shoal.cluster import LocalCluster, _gpus
from shoal.recipes._run.derived_defaults import choose_dtype

CAPABILITIES = {"Tesla T4": (7, 5), "Tesla V100": (7, 0), "NVIDIA A100": (8, 0), "NVIDIA H100": (9, 0)}


@pytest.fixture
def install(monkeypatch):
    """Makes torch see these cards."""

    def install(*cards):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: cards[index])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: CAPABILITIES[cards[index]])
        _gpus.ask_torch.cache_clear()

    yield install
    _gpus.ask_torch.cache_clear()


@pytest.mark.parametrize(
    ("cards", "dtype"),
    [
        (["Tesla T4"], "float32"),
        (["Tesla V100"], "float32"),
        (["NVIDIA A100", "NVIDIA H100"], "bfloat16"),
        (["NVIDIA H100", "Tesla T4"], "float32"),
    ],
)
def test_the_oldest_card_decides_the_dtype(install, cards, dtype):
    install(*cards)
    with LocalCluster() as cluster:
        assert choose_dtype("auto", True, cluster) == dtype
        assert choose_dtype("auto", False, cluster) == choose_dtype("fp32", True, cluster) == "float32"


def test_a_card_that_the_cluster_leaves_out_does_not_count(install):
    install("NVIDIA H100", "Tesla T4")
    with LocalCluster(nodes=[{"gpus": 1}]) as cluster:
        assert choose_dtype("auto", True, cluster) == "bfloat16"


@pytest.mark.parametrize(("card", "warned"), [("Tesla T4", True), ("NVIDIA A100", False)])
def test_bfloat16_that_was_asked_for_is_used_and_its_cost_is_told(install, caplog, monkeypatch, card, warned):
    install(card)
    monkeypatch.setattr(logging.getLogger("shoal"), "handlers", [caplog.handler])
    with LocalCluster() as cluster:
        assert choose_dtype("bf16", True, cluster) == "bfloat16"
    assert (f"no bfloat16: {card}. They emulate it" in caplog.text) == warned


def test_rays_names_for_cards():
    old = (
        "V100 V100S T4 T4G T1000 P100 P40 K80 M60 GV100 RTX-8000 TITAN-V TITAN-RTX GeForce-GTX-1080-Ti GeForce-RTX-2080"
    )
    new = "A100 A100-80G A10G A2 L4 L40S H100 H20 GH200 B200 GB10 RTX-A6000 RTX-PRO-6000 GeForce-RTX-3090 TPU-V4"
    nodes = [{f"accelerator_type:{name}": 1.0, "T4": 1.0} for name in f"{old} {new}".split()]
    assert _gpus.labelled_cards_without_bfloat16([*nodes, {"accelerator_type:P4": 0}]) == sorted(old.split())


@pytest.mark.isolated
def test_on_ray_the_nodes_cards_decide_and_not_the_drivers(on_ray):
    on_ray.add(gpus=1, **{"accelerator_type:A100": 1})
    assert choose_dtype("auto", True, on_ray.cluster) == "bfloat16"
    on_ray.add(gpus=1, **{"accelerator_type:T4": 1})
    assert choose_dtype("auto", True, on_ray.cluster) == "float32"


@pytest.mark.gpu
def test_a_driver_with_no_torch_learns_of_the_cards_from_a_child():
    code = (
        "import ctypes.util, sys; from shoal.cluster import LocalCluster; ctypes.util.find_library = str\n"
        "with LocalCluster() as one: print(one.nodes[0].gpus, one.runtime.cards_without_bfloat16())\n"
        "assert 'torch' not in sys.modules"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    with LocalCluster() as cluster:
        old = cluster.runtime.cards_without_bfloat16()
    assert printed == f"{torch.cuda.device_count()} {old}\n"
    assert bool(old) != torch.cuda.is_bf16_supported(including_emulation=False)
