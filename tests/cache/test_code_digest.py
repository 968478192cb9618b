"""What counts as a change of `decode`, for the warning of `cache_decoded`."""

import argparse
import textwrap

import numpy as np
import pytest
import torch

from asyncload._cache.code_digest import code_digest


def digest_of(source, value):
    space = {"__name__": "__main__", "np": np, "torch": torch, "argparse": argparse}
    exec(textwrap.dedent(source).replace("VALUE", value), space)
    return code_digest(space["decode"])


@pytest.mark.parametrize(
    "source",
    [
        "SIZES = {'side': VALUE}\ndef decode(data): return SIZES['side']",
        "SIZES = [VALUE]\ndef decode(data): return SIZES[0]",
        "IDS = dict.fromkeys(range(5000), 0) | {4999: VALUE}\ndef decode(data): return IDS[data]",
        "KEPT = {'a', 'VALUE'}\ndef decode(data): return data in KEPT",
        "SCALE = VALUE\ndef decode(data): return [byte * SCALE for byte in data]",
        "SCALE = VALUE\ndef decode(data): return map(lambda byte: byte * SCALE, data)",
        "decode = (lambda mean: lambda data: data - mean)(np.array([0.5, VALUE]))",
        "MEAN = torch.tensor([VALUE])\ndef decode(data): return data - MEAN",
        "args = argparse.Namespace(side=VALUE)\ndef decode(data): return args.side",
        "def helper(): return VALUE\ndef decode(data): return helper()",
        "class D:\n side = VALUE\n def __call__(self, data): return self.side\ndecode = D()",
        "from asyncload import decoders\ndecode = decoders.image(size=VALUE)",
    ],
)
def test_a_changed_value_changes_the_digest(source):
    assert digest_of(source, "1") == digest_of(source, "1") != digest_of(source, "2")


def test_a_setting_that_is_not_read_does_not():
    source = "args = argparse.Namespace(side=1, run=VALUE)\ndef decode(data): return args.side"
    assert digest_of(source, "1") == digest_of(source, "2")
