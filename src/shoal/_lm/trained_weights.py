"""Which of a model's weights a run trains. A run stores this, since its checkpoints hold just those weights."""

import msgspec


class Scope(msgspec.Struct, frozen=True):
    """The choice of trained weights.

    Attributes:
        rules: The version of the rules that choose the model's class, its trained weights and LoRA's targets.
        tokens: With LoRA, the tokens whose embeddings are trained too.
        targets: With LoRA, the names of the layers that get an adapter. With none, all do.
        modules: With LoRA, the names of the modules whose every weight is trained.
    """

    rules: int = 2
    tokens: tuple[int, ...] = ()
    targets: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()


DEFAULT_SCOPE = Scope()
FIRST_SCOPE = Scope(rules=1)
"""The scope of a run or a checkpoint that stores none.

Its model is the one that `AutoModelForCausalLM` loads, a vision tower counts as trained, LoRA is on peft's
"all-linear", and there is no balancing loss.
"""
