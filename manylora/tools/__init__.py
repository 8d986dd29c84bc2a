"""Inspecting, converting and merging files, in any format that the engine serves."""

from manylora.tools.conversion import convert
from manylora.tools.findings import Inspection
from manylora.tools.inspection import inspect
from manylora.tools.merging import merge
from manylora.tools.output import Written

__all__ = ["Inspection", "Written", "convert", "inspect", "merge"]
