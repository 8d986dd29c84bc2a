from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    place: str
    subject: str
    detail: str
    is_fine: bool = True
