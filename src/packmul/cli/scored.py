"""What `eval` and `quantize --bits` need of the models whose predictions they measure."""

from typing import Any

from packmul.checkpoints import Checkpoint
from packmul.models.hf.configs import model_class, read_config
from packmul.models.hf.loading import require_transformers


def language_config(checkpoint: Checkpoint) -> Any:
    """Returns the config of a checkpoint's text model, which must predict the next token."""
    require_transformers()
    config = read_config(checkpoint)
    if not (kind := model_class(config)).can_generate() or config.is_encoder_decoder:
        raise ValueError(
            f"{checkpoint.source} is a {kind.__name__}; "
            "packmul measures only models that continue text"
        )
    return config.get_text_config()


def widen_on_cpu(model: Any) -> None:
    """Most CPUs multiply float32 much faster than 16 bits. It changes no code or scale."""
    if model.device.type == "cpu":
        model.float()
