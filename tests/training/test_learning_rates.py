import pytest
from peft import LoraConfig

from tests.training.runs import make_trainer


@pytest.mark.parametrize(
    ("built", "lora", "settings", "expected"),
    [
        ("grafted", True, {}, (4e-4, 3e-5, 4e-4)),
        ("grafted", True, {"learning_rate": 1e-3}, (1e-3, 3e-5, 1e-3)),
        ("grafted", True, {"connector_learning_rate": 1e-5}, (4e-4, 1e-5, 1e-5)),
        ("grafted", True, {"conv_learning_rate": 0.0}, (4e-4, 3e-5, 0.0)),
        ("grafted", False, {}, (5e-5, 5e-5, 5e-5)),
        ("assembled", True, {}, (4e-4, 3e-5, 3e-5)),  # Its conv features are raw.
    ],
)
def test_each_part_gets_its_rate(request, tmp_path, built, lora, settings, expected):
    model, processor = request.getfixturevalue(built)
    trainer = make_trainer(model, processor, tmp_path, peft_config=LoraConfig() if lora else None, **settings)
    groups = trainer.create_optimizer().param_groups
    rates = {weight: group["lr"] for group in groups for weight in group["params"]}
    trained = {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}

    assert sum(len(group["params"]) for group in groups) == len(trained)
    assert groups[0]["lr"] == expected[0]
    for name, weight in trained.items():
        assert rates[weight] == expected[("connector" in name) + ("conv_proj" in name)], name
