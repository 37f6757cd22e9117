"""Sampling with vLLM's servers, over HTTP and in token ids. vLLM itself is never imported."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.rollouts._vllm.flags import parse_server_url, parse_vllm_command
    from shoal.rollouts._vllm.given_servers import check_given_servers, offer_given_servers
    from shoal.rollouts._vllm.sampler import VllmSampler
else:
    __getattr__ = lazy_exports(__name__)
