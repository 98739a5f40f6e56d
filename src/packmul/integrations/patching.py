"""`patch_transformers`: `from_pretrained` opens other producers' checkpoints with our layers."""

from functools import cache

from packmul.models.hf.loading import require_transformers


@cache
def patch_transformers() -> None:
    """Makes `from_pretrained` open every quantized checkpoint that `load` reads, as `load` does.

    So do `pipeline`, PEFT and any other tool that calls it. This lasts for the process, and a
    second call does nothing. Dense checkpoints, methods that packmul does not know, and calls
    with another library's `quantization_config` stay with transformers.
    """
    require_transformers()
    from packmul.integrations import foreign

    foreign.install()
