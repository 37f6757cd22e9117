"""How `pytest -n` deals the tests out to its workers."""

import pytest

from tests.support import ROOT

# These start first, so that no worker begins a long file when the others are nearly done.
LONGEST = [
    "cluster/test_slurm.py",
    "cluster/test_slurm_jobs.py",
    "cluster/test_machines.py",
    "cluster/test_contract.py",
    "cluster/test_autoscaler.py",
    "swarm/test_recipes.py",
    "swarm/test_strategy.py",
    "porting/test_frameworks.py",
    "porting/test_differential.py",
    "porting/test_ray_train.py",
    "train/test_guarantees.py",
    "tune/test_trainers.py",
    "engine/test_numbers.py",
    "engine/test_elastic.py",
    "grpo/test_faults.py",
    "grpo/test_training.py",
    "grpo/test_vllm.py",
    "grpo/test_vllm_urls.py",
    "soak/test_soak.py",
    "test_own_recipe.py",
    "test_docs.py",
    "train/test_storage.py",
    "cli/test_sft.py",
    "cli/test_dpo.py",
    "cli/test_results.py",
    "test_package.py",
]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A file's tests stay on one worker, because they share fixtures, and the isolated ones share a child pytest."""
    from xdist.scheduler import LoadFileScheduling

    config.option.loadscopereorder = False  # which would put the files with the most tests first
    return LoadFileScheduling(config, log)


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        places = {ROOT / "tests" / name: place for place, name in enumerate(LONGEST)}
        items.sort(key=lambda item: places.get(item.path, len(places)))
