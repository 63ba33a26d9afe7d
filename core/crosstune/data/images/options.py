"""The config keys for images."""

from crosstune.config.schema import Options, option, options


@options
class ImageOptions(Options):
    """Images"""

    # A resume compares the images themselves, so they may have moved.
    image_folder: str | None = option(
        default=None,
        help="Where the paths of images start. Default: the data file's folder.",
        alters_run=False,
        yields=True,
    )
    allow_image_urls: bool = option(
        default=False, help="Fetch the images that rows give as URLs.", alters_run=False, yields=True
    )
    max_image_pixels: int | None = option(
        default=None,
        help="Scale images down to about this many pixels, and so to fewer tokens.",
        at_least=1,
        yields=True,
    )
    freeze_vision: bool = option(
        default=True,
        help="Leave the image tower as it is. false: train it, or with LoRA adapt it.",
        yields=True,
    )
    freeze_projector: bool | None = option(
        default=None,
        help="Likewise for what joins tower and text. Default: false; with LoRA, true.",
        yields=True,
    )
    image_cache_gb: float = option(
        default=4.0,
        help="Temporary disk space for images' features, while both are frozen.",
        at_least=0,
        alters_run=False,
        yields=True,
    )
