"""The changes that RCE makes to PEFT, transformers and torch, and the releases on which they are tested."""

import os

TESTED_VERSIONS = {"peft": ">=0.22,<0.23", "transformers": ">=5.27.1,<5.28", "trl": ">=1.21,<1.22"}
_SKIP_VARIABLE = "PEFT_RCE_SKIP_VERSION_CHECK"


def require_tested_version(package: str) -> None:
    """Raise `ImportError` unless the installed release of `package` is one of `TESTED_VERSIONS`."""
    from transformers.utils.versions import require_version

    requirement = package + TESTED_VERSIONS[package]
    hint = f"peft_rce needs a tested release: run `pip install '{requirement}'`, or set {_SKIP_VARIABLE}=1"
    if not os.environ.get(_SKIP_VARIABLE):
        require_version(requirement, hint)
