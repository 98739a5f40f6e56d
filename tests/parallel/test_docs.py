import re

import torch

from packmul.models.parallel.styles import STYLES
from tests import pages
from tests.models.families import with_trait


def test_the_page():
    page, names = pages.read("docs/parallel.md"), {}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        exec(pages.examples("docs/parallel.md")[-1], names)
    torch.testing.assert_close(
        names["y"], names["x"] @ names["w"].dequantize().T, rtol=0, atol=1e-4
    )
    assert set(re.findall(r'^\| `"(\w+)"` \|', page, re.MULTILINE)) == set(STYLES)
    both, mlps = (re.split(", | and ", found) for found in re.findall(r"MLPs of (.*?) \|", page))
    assert both == with_trait("shards_attention")
    assert sorted(both + mlps) == with_trait("shards_mlp")
