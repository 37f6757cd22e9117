"""What `shoal.train.huggingface` and `shoal.train.lightning` share."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.train._frameworks.fit import Fit, begin_fit, current_fit, report_folder
    from shoal.train._frameworks.global_batches import GlobalBatches, can_divide, fewest_samples, seeded
    from shoal.train._frameworks.lightning_classes import in_lightning, leave_sigterm_to_shoal
    from shoal.train._frameworks.loss_scale import LossScale
    from shoal.train._frameworks.versions import check_version
else:
    __getattr__ = lazy_exports(__name__)
