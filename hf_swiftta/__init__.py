"""Test-time adaptation for Hugging Face vision models.

These names and the `swiftta` command are the public API. Every submodule is internal.
"""

from .config import SwiTTAConfig
from .experts.bank import ExpertSummary
from .outputs import Classification, Segmentation, SwiTTAOutput
from .wrapper import SwiTTAWrapper

__version__ = "0.1.0"
__all__ = ["Classification", "ExpertSummary", "Segmentation", "SwiTTAConfig", "SwiTTAOutput", "SwiTTAWrapper"]
