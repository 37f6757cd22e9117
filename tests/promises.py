"""The tests behind what Shoal promises. `make test` runs every case of them, so none may be marked `slow`."""

import re

import pytest

from tests.support import ROOT

GUARANTEES = (ROOT / "docs/guarantees.md").read_text()

# Each section of docs/guarantees.md, with the folders, files and functions that test it.
SECTIONS = {
    "Guarantees": [
        "train/test_guarantees.py",
        "train/test_lost_work.py",
        "train/test_coordinator.py",
        "train/test_trainer.py",
        "cli/test_runs.py",
        "cli/test_sft.py::test_kills_change_nothing_with_dropout_on",
        "cluster/test_contract.py",
        "cluster/test_machines.py::test_a_cut_link_evicts_its_node_whose_old_worker_changes_nothing_and_the_node_rejoins",
        "cluster/test_machines.py::test_sigterm_to_ray_start_is_a_notice_that_costs_no_step",
        "queue/test_faults.py",
        "queue/test_loader.py",
        "grpo/test_faults.py::test_killing_a_sampler_a_reward_worker_a_worker_and_the_driver_changes_no_bit",
        "grpo/test_agents.py::test_killing_environments_a_sampler_and_a_worker_changes_no_bit",
        "grpo/test_faults.py::test_after_a_replay_no_sample_is_from_weights_that_are_gone_or_too_old",
        "grpo/test_faults.py::test_stages_are_resized_and_a_frozen_one_is_replaced",
        "grpo/test_faults.py::test_a_worker_above_the_minimum_makes_room_for_the_only_sampler",
        "grpo/test_faults.py::test_a_lost_queue_ends_the_run_even_with_no_limit_on_failures",
    ],
    "Slow workers": ["train/test_lost_work.py", "train/test_dealer.py"],
    "Hung workers": ["train/test_bad_workers.py", "test_supervision.py"],
    "Corrupt workers": ["train/test_bad_workers.py", "train/test_dealer.py"],
    "Sharded engines": ["engine/test_elastic.py", "engine/test_shard_copies.py", "engine/test_checkpoints.py"],
    "The same bits": ["train/test_guarantees.py", "train/test_loop.py"],
    "Where they end": ["train/test_loop.py", "train/test_long_messages.py"],
    "Bad steps and bad disks": [
        "train/test_loop.py",
        "train/test_checkpoints.py",
        "train/test_last_save.py",
        "train/test_watchers.py",
        "train/test_trackers.py",
        "cli/test_full_storage.py",
        "train/test_storage.py",
        "train/test_mirror.py",
        "train/test_trainer.py::test_a_worker_that_the_kernel_kills_for_memory_says_so",
    ],
    "Your files and models": [
        "test_kills.py",
        "test_outputs.py",
        "train/test_lease.py",
        "train/test_mirror.py",
        "train/test_transfers.py",
        "cli/test_keeping.py",
        "cli/test_overwriting.py",
        "cli/test_same_run.py",
        "train/test_same_run.py",
        "train/test_config_facts.py",
        "tune/test_same_sweep.py",
        "cli/test_kills.py::test_the_command_survives_kills_at_a_sample_of_its_writes",
    ],
    "The failure budget": ["train/test_trainer.py::test_the_failure_budget", "train/test_coordinator.py"],
    "The soak": ["soak/test_soak.py::test_a_short_soak_of_sft_ends_as_the_calm_run_does"],
    "Trust": [
        "test_wire.py",
        "test_streams.py",
        "grpo/test_privacy.py",
        "grpo/test_vllm.py::test_a_private_server_sleeps_in_turn_and_is_replaced_if_it_dies_between_two_turns",
        "swarm/test_strategy.py::test_a_founder_beyond_loopback_makes_a_secret_and_keeps_it",
        "swarm/test_strategy.py::test_a_codec_that_cannot_carry_the_values_is_refused",
        "train/test_file_transfer.py",
        "queue/test_bad_input.py",
        "cluster/test_machines.py::test_the_queue_maps_local_shards_and_encrypts_what_leaves_the_host",
    ],
}
CITED = re.findall(r"\btests/([\w/.:]*\w)", GUARANTEES)
STORED_FORMATS = ["released"]
WHEEL = [
    "test_package.py::test_the_wheel_has_every_file_of_the_package",
    "test_package.py::test_the_recipes_and_the_report_run[wheel]",
    "test_package.py::test_each_missing_extra_gives_its_own_line[wheel]",
]
PROMISED = {*(name for names in SECTIONS.values() for name in names), *CITED, *STORED_FORMATS, *WHEEL}


def is_promised(nodeid):
    return any(re.match(rf"tests/{re.escape(name)}($|/|::|\[)", nodeid) for name in PROMISED)


@pytest.hookimpl(tryfirst=True)  # before -m leaves the slow tests out
def pytest_collection_modifyitems(items):
    if slow := [item.nodeid for item in items if item.get_closest_marker("slow") and is_promised(item.nodeid)]:
        advice = "These test a promise (see tests/promises.py), so they may not be marked slow. Make them cheaper."
        raise pytest.UsageError("\n".join([advice, *slow]))
