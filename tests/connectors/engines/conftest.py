"""SGLang's and LMCache's own classes, in this process. `make test-engines` installs them."""

import os
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest

from softub.transfer import replace_mooncake

collect_ignore_glob = [] if os.environ.get("SOFTUB_TEST_ENGINES") else ["test_*.py"]


class Placeholders:
    """For what SGLang imports to compile GPU kernels and to read images. Nothing here calls it."""

    def find_spec(self, name, path, target=None):
        is_absent = name.partition(".")[0] in ("triton", "torchvision")
        return ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __version__="0.0.0", __spec__=spec)

    def exec_module(self, module):
        pass


if not collect_ignore_glob:
    # First, or they would take the placeholders for the packages.
    import torch._dynamo.repro.after_dynamo  # noqa: F401
    import transformers  # noqa: F401

    sys.meta_path.append(Placeholders())
    replace_mooncake()


@pytest.fixture(autouse=True)
def _apart(pool_apart):
    """No test here touches the user's own pool."""
