"""Ray's provider of fake nodes, with a gate at which a test can keep a node booting. The autoscaler imports it."""

import threading
from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

from tests.support import wait_for


class GatedProvider(FakeMultiNodeProvider):
    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        self._folder, self._launched, self._turn = Path(provider_config["folder"]), 0, threading.Lock()

    def _create_node_with_resources_and_labels(self, *arguments):
        with self._turn:
            wait_for(self._may_start, "the gate")
            super()._create_node_with_resources_and_labels(*arguments)
            self._launched += 1
            (self._folder / f"launched-{self._launched}").touch()

    def _may_start(self):
        try:
            return self._launched < int((self._folder / "allowed").read_text() or 0)
        except FileNotFoundError:
            return True
