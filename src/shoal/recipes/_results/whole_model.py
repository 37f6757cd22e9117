"""From what `shoal eval` and `shoal chat` are given to a whole model that transformers loads."""

import contextlib
import json
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from shoal._base import EXPORT_RECORD, cause_of, expand
from shoal.errors import ConfigError
from shoal.recipes._results.config import ExportConfig
from shoal.recipes._results.stored_run import is_run, open_run


class UsableModel(NamedTuple):
    name: str  # A folder, or a name on the Hub.
    template_variable: tuple[str, ...] = ()  # Those that a run was trained with.


@contextlib.contextmanager
def usable_model(name: str, step: str | None, say: Callable[[str], None]) -> Iterator[UsableModel]:
    """A run's step, or an adapter with its base, is written to a temporary folder that lasts as long as the block."""
    with tempfile.TemporaryDirectory(prefix="shoal-model-") as folder:
        merged, given = Path(folder, "model"), expand(name)
        if is_run(name):
            with open_run(name) as run:
                variables, chosen = tuple(run.settings.get("template_variable", ())), run.choose(step)
                own = str(run.directory.model) if chosen == run.exported_step else None
            if own is None:
                from shoal.recipes._results.exporting import export_step

                wanted = str(chosen) if step == "best" else step  # A live run's last step may move on meanwhile.
                _, chosen = export_step(name, ExportConfig(to=str(merged), step=wanted))
            say(f"Using step {chosen} of {name}.")
            yield UsableModel(own or str(merged), variables)
        elif step is not None:
            raise ConfigError(f"--step is for a run's directory, and {name} is none. Leave it out.")
        elif (given / "adapter_config.json").is_file() and not (given / "config.json").exists():
            _merge(given, merged)
            yield UsableModel(str(merged))
        else:
            yield UsableModel(name)


def _merge(adapter: Path, to: Path) -> None:
    import torch
    from peft import PeftModel

    from shoal._data import load_tokenizer
    from shoal._lm import describe_model, fetch_weights, no_progress_bars, read_model

    try:
        config = json.loads((adapter / "adapter_config.json").read_bytes())
        base, revision = str(config["base_model_name_or_path"]), config.get("revision")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"The adapter_config.json of {adapter} cannot be read: {cause_of(error)}") from error
    # An export names a local base by a path from itself, or from the working directory.
    base = str(adapter / base) if base.startswith(".") and (adapter / base).is_dir() else base
    if base.startswith(".") and not Path(base).is_dir():
        raise ConfigError(
            f"The base of the adapter {adapter}, {base}, is not there. Run this in the folder where it was exported, "
            f"or give the base's path as base_model_name_or_path in {adapter / 'adapter_config.json'}."
        )
    source = describe_model(base, revision, setting := f"The base of the adapter {adapter},")
    fetch_weights(base, source, setting)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*tie")  # Ties are settled below.
            model = PeftModel.from_pretrained(read_model(str(source.folder), torch.float32), adapter).merge_and_unload()
    except (RuntimeError, ValueError, OSError) as error:
        raise ConfigError(f"The adapter {adapter} does not fit its base, {base}: {cause_of(error)}") from error
    # An adapter may have trained one of the two, and not the other.
    is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
    with no_progress_bars():
        model.save_pretrained(to)
    # The tokenizer has the chat template that was trained. Inside an export, it lies beside the adapter's folder.
    real = adapter.resolve()
    folders = [real, real.parent] if real.name == "adapter" and (real.parent / EXPORT_RECORD).exists() else [real]
    own = next((str(one) for one in folders if (one / "tokenizer_config.json").is_file()), None)
    load_tokenizer(*((own, None) if own else (base, source.revision))).save_pretrained(to)
