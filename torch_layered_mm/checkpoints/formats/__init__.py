"""One file for each producer of checkpoints, which is all that a new one takes. They may import `checkpoints`."""

import importlib
import pkgutil

from ..producer import LayerFormat, Method, Producer
from ..settings import REQUIRED, Settings

_MODULES = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
PRODUCERS: dict[str, Producer] = {module.PRODUCER.name: module.PRODUCER for module in _MODULES if module.PRODUCER}


def read_method(settings: Settings) -> Method:
    """From a `quantization_config`."""
    unnamed = (name for name, producer in PRODUCERS.items() if producer.unnamed_by in settings.values)
    name = settings.choice("quant_method", *PRODUCERS, default=next(unnamed, REQUIRED))
    ignored = settings.names("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
    format = PRODUCERS[name].from_config(settings)
    format_of = (lambda *names, kind="": format) if isinstance(format, LayerFormat) else format
    return Method(
        format_of, set(ignored), scheme if isinstance(scheme := settings.values.get("kv_cache_scheme"), dict) else None
    )
