from clinfer.compiler.graph import load_model
from clinfer.compiler.schedule.groups import Product
from clinfer.models.sources import resolve_source
from clinfer.runtime.signature import general
from clinfer.tools.workbench import groups_of
from tests.small_models import NVIDIA, describe, make_feeds


def product_of(model, capabilities=NVIDIA, open_size=9):
    source = resolve_source(model)
    loaded, shapes = (
        load_model(source),
        [array.shape for array in make_feeds(model, {"w": open_size}).values()],
    )
    groups = groups_of(
        loaded, general(describe(source, loaded).inputs), shapes, capabilities, precision="fp16"
    )
    return next(item for item in groups if isinstance(item.group.core, Product))
