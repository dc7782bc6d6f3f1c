"""Reading "shape:key=value,..."."""

from softub._topology._loading._mistakes import Mistake, S, unknown, validated
from softub._topology._loading._schema import CableSection, SettingsSection
from softub._topology._loading._shapes import SHAPES, Shape


def read_short_form(text: str) -> tuple[Shape, CableSection, SettingsSection]:
    kind, _, rest = (piece.strip() for piece in text.partition(":"))
    if kind not in SHAPES:
        raise Mistake(unknown("shape", kind, SHAPES))
    shape = SHAPES[kind]

    keys = [*shape.model_fields, *CableSection.model_fields, *SettingsSection.model_fields]
    items = [item.strip() for item in rest.split(",") if item.strip()]
    if "size" in keys and items and "=" not in items[0]:
        items[0] = f"size={items[0]}"

    written: dict[str, str] = {}
    for item in items:
        key, equals, value = (piece.strip() for piece in item.partition("="))
        if not equals:
            raise Mistake(f"{item!r} must be key=value, such as ports=2 or weights=3/1")
        if key not in keys:
            raise Mistake(unknown("key", key, keys))
        if key in written:
            raise Mistake(f"{key}: is given twice")
        written[key] = value

    def pick(section: type[S]) -> S:
        return validated(section, {k: v for k, v in written.items() if k in section.model_fields})

    return pick(shape), pick(CableSection), pick(SettingsSection)
