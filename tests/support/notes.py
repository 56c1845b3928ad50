"""The data pass's remarks as text, to search in."""

from xlatune.data.notes import Kind, as_remark

CORRECTED = f"{Kind.RULE}: "


def spelt(remark):
    kind, text = as_remark(remark)
    return text if kind == Kind.INFO else f"{kind}: {text}"
