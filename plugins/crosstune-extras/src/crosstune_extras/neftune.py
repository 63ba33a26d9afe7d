"""NEFTune (Jain et al., 2023): `sft` with noise on the input embeddings. Each backend has its own trainer.

The noise is uniform within ±alpha / sqrt(L * width). L is the length of the token's own sample, whatever it
is packed with, counted as the model reads it: up to the token that predicts the last target.
"""

from crosstune import SFTConfig, UserError, option, options


@options
class NEFTuneConfig(SFTConfig):
    """NEFTune"""

    neftune_noise_alpha: float = option(default=5.0, help="The size of the noise: 5 to 15.", at_least=0)
    share_prefixes: bool = option(default=False, help="Must stay false with NEFTune.", alters_run=False)

    def __attrs_post_init__(self) -> None:
        if self.share_prefixes:
            raise UserError("NEFTune gives each sample its own noise, so `share_prefixes` must be false.")
