"""The comparison shows something only if the sample holds every feature, and the model is not the product."""

import re
from pathlib import Path

from generated.features import every_feature, features_used, quick_sample
from generated.generating import generate


def test_every_feature_occurs_in_the_quick_sample():
    used = {feature for seed in quick_sample() for feature in features_used(generate(seed))}
    assert sorted(every_feature() - used) == []


def test_the_model_takes_nothing_from_teamtape():
    here = Path(__file__).parent
    for path in [here / "program.py", here / "behaviour.py", here / "generating.py", *here.glob("model/*.py")]:
        imported = re.findall(r"^\s*(?:from|import) .*", path.read_text(), re.MULTILINE)
        assert not re.search("teamtape|building|running|support", "\n".join(imported)), path
